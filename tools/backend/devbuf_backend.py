"""The build backend: meson-python, without the limited API on a free-threaded Python.

pyproject.toml cannot make that setting depend on the interpreter, and meson-python stops if the
two disagree.
"""

import sysconfig

import mesonpy

get_requires_for_build_sdist = mesonpy.get_requires_for_build_sdist
get_requires_for_build_wheel = mesonpy.get_requires_for_build_wheel
get_requires_for_build_editable = mesonpy.get_requires_for_build_editable


def for_this_python(config_settings):
    settings = dict(config_settings or {})
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        given = settings.get("setup-args", [])
        given = [given] if isinstance(given, str) else given
        settings["setup-args"] = ["-Dpython.allow_limited_api=false", *given]
    return settings


def build_sdist(sdist_directory, config_settings=None):
    return mesonpy.build_sdist(sdist_directory, for_this_python(config_settings))


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    settings = for_this_python(config_settings)
    return mesonpy.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    settings = for_this_python(config_settings)
    return mesonpy.build_editable(wheel_directory, settings, metadata_directory)

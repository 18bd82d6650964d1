# Sourced by the other tools, from the top of the checkout. PYTHON picks the interpreter.
python=${PYTHON:-python3}
work=$PWD/build/$("$python" -c 'import sys; print("py%d.%d" % sys.version_info[:2])')

# Makes and enters a virtual environment with the build requirements and the named dependency groups.
enter_environment() {
  [ -x "$work/venv/bin/pip" ] || "$python" -m venv "$work/venv"
  export PATH=$work/venv/bin:$PATH
  local group stamp
  for group in build "$@"; do
    stamp=$work/venv/installed-$group
    cmp -s pyproject.toml "$stamp" && continue
    echo "Installing the '$group' requirements" >&2
    python -m pip install --quiet 'pip>=25.1'
    python -m pip install --quiet --group "$group"
    cp pyproject.toml "$stamp"
  done
}

# Builds in $work/NAME, with any further meson options, and installs into the environment.
install_devbuf() {
  local folder=$work/$1 option options=()
  for option in "${@:2}"; do options+=("-Csetup-args=$option"); done
  echo "Building devbuf" >&2
  python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    "-Cbuild-dir=$folder" "${options[@]}" .
}

project(
  'devbuf',
  'cpp',
  version: '0.2.0',
  meson_version: '>= 1.3',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'b_lto=true',
    'b_pch=false',
    'warning_level=2',
    # Parsing headers is most of a build. So private names must be unique within each library.
    'unity=on',
    'unity_size=1000',
  ],
)

python = import('python').find_installation(pure: false)
free_threaded = python.get_variable('Py_GIL_DISABLED', 0) == 1
if free_threaded and python.language_version().version_compare('< 3.14')
  error('devbuf needs free-threaded Python to be 3.14 or later. Use that, or a build with the GIL.')
endif
if host_machine.system() != 'linux'
  error('devbuf runs on Linux only.')
endif

cpp = meson.get_compiler('cpp')
add_project_arguments(
  cpp.get_supported_arguments('-Wno-missing-field-initializers', '-fno-plt', '-ffunction-sections'),
  language: 'cpp',
)

subdir('include')
subdir('src')
if get_option('tests')
  subdir('tests')
endif

project('frames', 'c', meson_version: '>= 1.3', default_options: ['c_std=c99', 'warning_level=3'])

python = import('python').find_installation(pure: false)

# pkg-config finds devbuf if `python -m devbuf --pkgconfig-dir` is in PKG_CONFIG_PATH.
devbuf = dependency('devbuf', method: 'pkg-config', required: false)
if not devbuf.found()
  headers = run_command(python, '-m', 'devbuf', '--include-dir', check: true).stdout().strip()
  devbuf = declare_dependency(compile_args: '-I' + headers)
endif

python.extension_module(
  'frames',
  'frames.c',
  dependencies: [devbuf, dependency('threads')],
  limited_api: '3.9',
  install: true,
)

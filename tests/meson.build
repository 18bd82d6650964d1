subdir('driver')
subdir('preload')
subdir('unit')

add_languages('c', native: false)

# The benchmarks and the tests compile these themselves. They are here so that the linter knows how.
static_library(
  'for_lint',
  files(
    '../docs/examples/frames/frames.c',
    '../docs/examples/landing/landing.cpp',
    '../tools/arm/launcher.c',
    '../tools/bench/files.cpp',
    '../tools/bench/raw.cpp',
    '../tools/bench/table.cpp',
    'c_api/importer.c',
    'c_api/owners.cpp',
    'c_api/released_abi.c',
    'c_api/user.c',
  ),
  c_args: '-DEMULATOR="qemu"',
  include_directories: public_headers,
  dependencies: [cuda_headers, python.dependency()],
  override_options: ['unity=off'],
  build_by_default: false,
)

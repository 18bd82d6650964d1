subdir('driver')
subdir('native')

# The benchmarks compile this themselves. It is here so that the linter knows how to.
static_library('raw', '../tools/bench/raw.cpp', dependencies: cuda_headers, build_by_default: false)

# These are preloaded, in front of any sanitizer. Only nvtx_tool is loaded by NVTX instead.
foreach name : ['count_allocations', 'faulty_disk', 'inject_failures', 'made_up_topology', 'nvtx_tool', 'order_exceptions']
  shared_library(
    name,
    name + '.cpp',
    dependencies: [cuda_headers, threads, cpp.find_library('dl', required: false)],
    override_options: ['b_sanitize=none', 'b_coverage=false', 'b_lto=false', 'optimization=2'],
  )
endforeach

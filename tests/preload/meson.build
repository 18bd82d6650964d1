# These are preloaded, in front of any sanitizer.
foreach name : ['count_allocations', 'faulty_disk', 'inject_failures', 'made_up_topology', 'order_exceptions']
  shared_library(
    name,
    name + '.cpp',
    dependencies: [threads, cpp.find_library('dl', required: false)],
    override_options: ['b_sanitize=none', 'b_coverage=false', 'b_lto=false', 'optimization=2'],
  )
endforeach

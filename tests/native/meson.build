executable(
  'unit_tests',
  'unit_tests.cpp',
  'pages_test.cpp',
  'planner_test.cpp',
  'thread_count_test.cpp',
  include_directories: source_root,
  link_with: [host, core],
  dependencies: threads,
)

# These are preloaded, in front of any sanitizer.
foreach name : ['count_allocations', 'inject_failures', 'order_exceptions']
  shared_library(
    name,
    name + '.cpp',
    dependencies: [threads, cpp.find_library('dl', required: false)],
    override_options: ['b_sanitize=none', 'b_coverage=false', 'b_lto=false', 'optimization=2'],
  )
endforeach

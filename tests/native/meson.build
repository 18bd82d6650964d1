executable(
  'unit_tests',
  'unit_tests.cpp',
  'planner_test.cpp',
  'thread_count_test.cpp',
  include_directories: source_root,
  link_with: [host, core],
  dependencies: threads,
)

shared_library(
  'count_allocations',
  'count_allocations.cpp',
  dependencies: cpp.find_library('dl', required: false),
  override_options: ['b_sanitize=none', 'b_lto=false'],
)

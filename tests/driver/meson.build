shared_library(
  'cuda',
  'entry_points.cpp',
  'kernels.cpp',
  'machine.cpp',
  'mappings.cpp',
  'memory.cpp',
  'modules.cpp',
  'queues.cpp',
  'streams.cpp',
  'transfers.cpp',
  soversion: '1',
  include_directories: source_root,
  dependencies: [cuda_headers, threads, cpp.find_library('dl', required: false)],
  # Instrumented, it runs kernels far too slowly. A sanitizer still sees its locks and its copies.
  override_options: ['b_sanitize=none', 'b_coverage=false', 'optimization=2'],
)

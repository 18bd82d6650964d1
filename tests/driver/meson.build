shared_library(
  'cuda',
  'entry_points.cpp',
  'kernels.cpp',
  'machine.cpp',
  'memory.cpp',
  'queues.cpp',
  'streams.cpp',
  'transfers.cpp',
  soversion: '1',
  include_directories: source_root,
  dependencies: [cuda_headers, threads, cpp.find_library('dl', required: false)],
)

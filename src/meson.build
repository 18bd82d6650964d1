source_root = include_directories('.')
threads = dependency('threads')

# Only the last target sees Python, and only `cuda` sees CUDA.
core = static_library(
  'core',
  files(
    'core/backend.cpp',
    'core/busy_streams.cpp',
    'core/checks.cpp',
    'core/dispatch.cpp',
    'core/dtype.cpp',
    'core/error.cpp',
    'core/exportable.cpp',
    'core/host_bytes.cpp',
    'core/host_executor.cpp',
    'core/job.cpp',
    'core/ledger.cpp',
    'core/number.cpp',
    'core/planner.cpp',
    'core/reaper.cpp',
    'core/request.cpp',
    'core/scratch.cpp',
    'core/sequence.cpp',
    'core/single.cpp',
    'core/stream.cpp',
    'core/stream_choice.cpp',
    'core/stream_holds.cpp',
    'core/struct_format.cpp',
    'core/trace.cpp',
    'core/view.cpp',
    'core/waiting.cpp',
    'core/walk.cpp',
    'core/workers.cpp',
  ),
  dependencies: threads,
  gnu_symbol_visibility: 'inlineshidden',
)

host = static_library(
  'host',
  files(
    'host/cpu.cpp',
    'host/pages.cpp',
    'host/system_files.cpp',
    'host/thread_count.cpp',
  ),
  gnu_symbol_visibility: 'inlineshidden',
)

embed_ptx = files('cuda/kernels/embed_ptx.py')
cuda_include = run_command(python, embed_ptx, 'include-dir', check: true).stdout().strip()
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])
ptx = custom_target(
  input: 'cuda/kernels/kernels.cu',
  output: 'kernel_ptx.cpp',
  depend_files: files('cuda/kernels/arguments.hpp', 'cuda/kernels/bodies.hpp'),
  command: [python, embed_ptx, 'compile', '@INPUT@', meson.current_source_dir(), '@OUTPUT@'],
)

cuda = static_library(
  'cuda_back_end',
  ptx,
  files(
    'cuda/allocator.cpp',
    'cuda/arena.cpp',
    'cuda/context.cpp',
    'cuda/copies.cpp',
    'cuda/driver.cpp',
    'cuda/driver_errors.cpp',
    'cuda/event.cpp',
    'cuda/executor.cpp',
    'cuda/fills.cpp',
    'cuda/gpu.cpp',
    'cuda/gpu_stream.cpp',
    'cuda/kernel_set.cpp',
    'cuda/launches.cpp',
    'cuda/other_gpus.cpp',
    'cuda/pins.cpp',
    'cuda/platform.cpp',
    'cuda/staging.cpp',
    'cuda/stream_directory.cpp',
  ),
  dependencies: [cuda_headers, cpp.find_library('dl', required: false)],
  gnu_symbol_visibility: 'inlineshidden',
)

link_args = ['-Wl,--version-script=' + meson.current_source_dir() / 'python/exports.map', '-Wl,--gc-sections']
# Its own copy of the C++ library cannot clash with the one that another extension loaded first.
if get_option('b_sanitize') == 'none' and cpp.links(
  '#include <string>\nint main() { return std::string(99, 0).empty(); }',
  args: '-static-libstdc++',
  name: 'static libstdc++',
)
  link_args += '-static-libstdc++'
endif

native = python.extension_module(
  '_native',
  files(
    'python/arguments.cpp',
    'python/array_type.cpp',
    'python/array_views.cpp',
    'python/batches.cpp',
    'python/binding.cpp',
    'python/buffer_factories.cpp',
    'python/buffer_pickle.cpp',
    'python/buffer_type.cpp',
    'python/c_api/completion.cpp',
    'python/c_api/memory.cpp',
    'python/c_api/objects.cpp',
    'python/c_api/operations.cpp',
    'python/c_api/pieces.cpp',
    'python/c_api/status.cpp',
    'python/c_api/streams.cpp',
    'python/c_api/table.cpp',
    'python/cursor.cpp',
    'python/devices.cpp',
    'python/dtypes.cpp',
    'python/errors.cpp',
    'python/event_type.cpp',
    'python/fill_value.cpp',
    'python/foreign_streams.cpp',
    'python/gil.cpp',
    'python/held_export.cpp',
    'python/indices.cpp',
    'python/item_list.cpp',
    'python/memory_object.cpp',
    'python/module.cpp',
    'python/operand.cpp',
    'python/operations.cpp',
    'python/port.cpp',
    'python/process_hooks.cpp',
    'python/protocols/array_interface.cpp',
    'python/protocols/buffer_protocol.cpp',
    'python/protocols/dlpack_export.cpp',
    'python/protocols/dlpack_import.cpp',
    'python/protocols/ndarray.cpp',
    'python/ref.cpp',
    'python/ssize_array_type.cpp',
    'python/stream_type.cpp',
    'python/type_cache.cpp',
  ),
  # Python.h must come before every standard header.
  cpp_args: ['-include', 'Python.h', '-DDEVBUF_VERSION="@0@"'.format(meson.project_version())],
  include_directories: public_headers,
  link_with: [cuda, host, core],
  link_args: link_args,
  limited_api: '3.9',
  install: true,
  subdir: 'devbuf',
)

python.install_sources(
  'devbuf/__init__.py',
  'devbuf/__main__.py',
  'devbuf/_completions.py',
  'devbuf/_demo.py',
  'devbuf/_native.pyi',
  'devbuf/aio.py',
  'devbuf/py.typed',
  subdir: 'devbuf',
)

python.install_sources(
  'devbuf/_bench/__init__.py',
  'devbuf/_bench/cases.py',
  'devbuf/_bench/harness.py',
  'devbuf/_bench/peers.py',
  'devbuf/_bench/report.py',
  subdir: 'devbuf/_bench',
)

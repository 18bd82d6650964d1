/* Every released offset, size, signature and number. Lines are added here, and never changed. */
#include <devbuf/devbuf.h>

#define NUMBER(name, value) _Static_assert((name) == (value), #name " changed")
#define FIELD(type, name, offset, ...)                                                        \
  _Static_assert(offsetof(type, name) == (offset) &&                                          \
                     __builtin_types_compatible_p(__typeof__(((type*)0)->name), __VA_ARGS__), \
                 #type "." #name " changed")
#define ENTRY(name, slot, result, ...) \
  FIELD(devbuf_api, name, 16 + 8 * (slot), result (*)(__VA_ARGS__))
#define CALL(name, slot, ...) ENTRY(name, slot, int32_t, __VA_ARGS__, devbuf_error*)

typedef const devbuf_api* api;
typedef const devbuf_memory* memory;
typedef const devbuf_piece* piece;
typedef const devbuf_stream* stream;
typedef const ptrdiff_t* integers;
typedef void (*deleter)(void*);
typedef void (*callback)(void*, ptrdiff_t, const devbuf_error*);

NUMBER(DEVBUF_ABI_MAJOR, 1);
NUMBER(DEVBUF_OK, 0);
NUMBER(DEVBUF_TYPE_ERROR, 1);
NUMBER(DEVBUF_VALUE_ERROR, 2);
NUMBER(DEVBUF_INDEX_ERROR, 3);
NUMBER(DEVBUF_RUNTIME_ERROR, 4);
NUMBER(DEVBUF_CUDA_ERROR, 5);
NUMBER(DEVBUF_OUT_OF_MEMORY, 6);
NUMBER(DEVBUF_OS_ERROR, 7);
NUMBER(DEVBUF_CPU, -1);
NUMBER(DEVBUF_DEFAULT_DEVICE, -2);
NUMBER(DEVBUF_HOST, 0);
NUMBER(DEVBUF_PINNED, 1);
NUMBER(DEVBUF_MANAGED, 2);
NUMBER(DEVBUF_DEVICE, 3);
NUMBER(DEVBUF_FILE, 4);
NUMBER(DEVBUF_UNORDERED, 1);
NUMBER(DEVBUF_FIND_PINNED, 2);
NUMBER(DEVBUF_ALLOW_FILES, 4);
NUMBER(DEVBUF_READ, 0);
NUMBER(DEVBUF_UPDATE, 1);
NUMBER(DEVBUF_REPLACE, 2);
NUMBER(DEVBUF_CREATE, 3);
NUMBER(DEVBUF_CHOOSE_BY_CACHE, 0);
NUMBER(DEVBUF_DIRECT, 1);
NUMBER(DEVBUF_THROUGH_CACHE, 2);
NUMBER(DEVBUF_BYTES, 1);
NUMBER(DEVBUF_CONST_BYTES, 2);
NUMBER(DEVBUF_WHOLE, 3);
NUMBER(DEVBUF_PART, 4);

FIELD(devbuf_error, size, 0, uint32_t);
FIELD(devbuf_error, status, 4, int32_t);
FIELD(devbuf_error, cuda_code, 8, int32_t);
FIELD(devbuf_error, cuda_name, 12, char[68]);
FIELD(devbuf_error, message, 80, char[432]);

FIELD(devbuf_info, size, 0, uint32_t);
FIELD(devbuf_info, device, 4, int32_t);
FIELD(devbuf_info, kind, 8, int32_t);
FIELD(devbuf_info, readonly, 12, int32_t);
FIELD(devbuf_info, c_contiguous, 16, int32_t);
FIELD(devbuf_info, ndim, 20, int32_t);
FIELD(devbuf_info, data, 24, void*);
FIELD(devbuf_info, nbytes, 32, ptrdiff_t);
FIELD(devbuf_info, itemsize, 40, ptrdiff_t);
FIELD(devbuf_info, shape, 48, integers);
FIELD(devbuf_info, strides, 56, integers);
FIELD(devbuf_info, dtype, 64, char[32]);

FIELD(devbuf_piece, size, 0, uint32_t);
FIELD(devbuf_piece, form, 4, uint32_t);
FIELD(devbuf_piece, memory, 8, memory);
FIELD(devbuf_piece, start, 16, uintptr_t);
FIELD(devbuf_piece, nbytes, 24, ptrdiff_t);

FIELD(devbuf_api, abi_major, 0, uint32_t);
FIELD(devbuf_api, size, 4, uint32_t);
FIELD(devbuf_api, version, 8, const char*);
ENTRY(describe, 0, devbuf_memory*, api, PyObject*, stream, uint32_t);
ENTRY(release_now, 1, void, devbuf_memory*);
ENTRY(stream_from_object, 2, int, api, PyObject*, devbuf_stream**);
ENTRY(make_buffer, 3, PyObject*, api, memory);
ENTRY(wrap_buffer, 4, PyObject*, api, piece, deleter, void*);
ENTRY(raise_error, 5, PyObject*, api, const devbuf_error*);
CALL(allocate, 6, ptrdiff_t, int32_t, int32_t, devbuf_memory**);
CALL(wrap, 7, piece, deleter, void*, devbuf_memory**);
CALL(view, 8, piece, const char*, int32_t, integers, integers, devbuf_memory**);
CALL(inspect, 9, memory, devbuf_info*);
ENTRY(release, 10, void, devbuf_memory*);
CALL(release_after, 11, devbuf_memory*, stream);
CALL(stream_create, 12, int32_t, devbuf_stream**);
CALL(stream_wrap, 13, void*, int32_t, devbuf_stream**);
ENTRY(stream_release, 14, void, devbuf_stream*);
CALL(stream_handle, 15, stream, void**);
CALL(stream_device, 16, stream, int32_t*);
CALL(stream_wait, 17, stream, stream);
CALL(stream_done, 18, stream, int*);
CALL(stream_synchronize, 19, stream);
CALL(stream_notify, 20, stream, callback, void*);
CALL(fill, 21, piece, const void*, ptrdiff_t, stream);
CALL(copy, 22, piece, piece, stream);
CALL(gather, 23, piece, piece, ptrdiff_t, stream, ptrdiff_t*);
CALL(scatter, 24, piece, ptrdiff_t, piece, stream, ptrdiff_t*);
CALL(copy_batch, 25, piece, piece, ptrdiff_t, stream);
CALL(copy_blocks, 26, piece, integers, piece, integers, ptrdiff_t, ptrdiff_t, stream);
CALL(start_write, 27, piece, ptrdiff_t*, piece, ptrdiff_t, stream, callback, void*);
CALL(start_read, 28, piece, ptrdiff_t*, piece, ptrdiff_t, stream, callback, void*);
CALL(copy_cast, 29, piece, piece, ptrdiff_t, stream);
CALL(gather_cast, 30, piece, piece, ptrdiff_t, stream, ptrdiff_t*);
CALL(open_file, 31, const char*, int, int32_t, ptrdiff_t, int32_t, devbuf_memory**);
CALL(flush, 32, memory, int);
CALL(batch_create, 33, piece, piece, ptrdiff_t, int, piece, piece, ptrdiff_t, devbuf_batch**);
CALL(batch_run, 34, const devbuf_batch*, stream);
ENTRY(batch_release, 35, void, devbuf_batch*);
CALL(crc32, 36, piece, stream, uint32_t*);
CALL(crc32_batch, 37, piece, ptrdiff_t, stream, uint32_t*);

/* These alone move up, when something is appended and pinned above. A struct that grows must still
 * be accepted at its earlier sizes. */
NUMBER(sizeof(devbuf_error), 512);
NUMBER(sizeof(devbuf_info), 96);
NUMBER(sizeof(devbuf_piece), 32);
NUMBER(sizeof(devbuf_api), 16 + 8 * 38);

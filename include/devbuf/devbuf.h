/* devbuf's C interface: one table of functions, fetched at run time. Nothing is linked.
 *
 * The table only grows at its end, and so do the structs, which start with their size. So an
 * extension keeps working with every later devbuf of the same DEVBUF_ABI_MAJOR. */
#ifndef DEVBUF_H
#define DEVBUF_H

#include <Python.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*,performance-enum-size): this is C. */

#define DEVBUF_ABI_MAJOR 1

/* A status is named for the Python exception that raise_error() makes of it. More may be added. */
typedef int32_t devbuf_status;
enum {
  DEVBUF_OK = 0,
  DEVBUF_TYPE_ERROR = 1,
  DEVBUF_VALUE_ERROR = 2,
  DEVBUF_INDEX_ERROR = 3,
  DEVBUF_RUNTIME_ERROR = 4,
  DEVBUF_CUDA_ERROR = 5,
  DEVBUF_OUT_OF_MEMORY = 6,
  DEVBUF_OS_ERROR = 7 /* only with files; the message ends with the path */
};

/* Start a devbuf_error as DEVBUF_ERROR_INIT. Only a call that fails writes to it. */
typedef struct devbuf_error {
  uint32_t size;
  devbuf_status status;
  int32_t cuda_code; /* the driver's CUresult, the errno of a DEVBUF_OS_ERROR, or 0 */
  char cuda_name[68];
  char message[432];
} devbuf_error;
#define DEVBUF_ERROR_INIT {sizeof(devbuf_error), DEVBUF_OK, 0, {0}, {0}}

/* A device is a GPU's ordinal, or one of these. */
enum { DEVBUF_CPU = -1, DEVBUF_DEFAULT_DEVICE = -2 };

/* Kinds of memory. More may be added. */
enum { DEVBUF_HOST = 0, DEVBUF_PINNED = 1, DEVBUF_MANAGED = 2, DEVBUF_DEVICE = 3, DEVBUF_FILE = 4 };

/* Flags of describe(). */
enum {
  DEVBUF_UNORDERED = 1,   /* wait for nothing */
  DEVBUF_FIND_PINNED = 2, /* ask the driver whether another library's host memory is pinned */
  DEVBUF_ALLOW_FILES = 4  /* also take a file's Buffer or Array, which has no address */
};

/* open_file()'s modes, which are Python's "r", "r+", "w" and "x", and its uses of the cache. */
enum { DEVBUF_READ = 0, DEVBUF_UPDATE = 1, DEVBUF_REPLACE = 2, DEVBUF_CREATE = 3 };
enum { DEVBUF_CHOOSE_BY_CACHE = 0, DEVBUF_DIRECT = 1, DEVBUF_THROUGH_CACHE = 2 };

/* A description of some memory, and a hold on it. It never changes, so threads may share it. */
typedef struct devbuf_memory devbuf_memory;
/* A stream on a GPU or on the cpu. Threads may share it. */
typedef struct devbuf_stream devbuf_stream;
/* Copies and fills that are checked and planned once. It never changes, so threads may share it. */
typedef struct devbuf_batch devbuf_batch;

/* Start a devbuf_info as DEVBUF_INFO_INIT; `size` comes back as the bytes filled in. `shape`
 * and `strides` live as long as the devbuf_memory. */
typedef struct devbuf_info {
  uint32_t size;
  int32_t device; /* DEVBUF_CPU for DEVBUF_HOST and DEVBUF_FILE */
  int32_t kind;
  int32_t readonly;
  int32_t c_contiguous;
  int32_t ndim;
  void* data; /* the first element; null for a file */
  ptrdiff_t nbytes;
  ptrdiff_t itemsize;
  const ptrdiff_t* shape;
  const ptrdiff_t* strides; /* in bytes */
  char dtype[32];           /* a name such as "bfloat16", else NumPy's typestr */
} devbuf_info;
#define DEVBUF_INFO_INIT {sizeof(devbuf_info), 0, 0, 0, 0, 0, NULL, 0, 0, NULL, NULL, {0}}

/* An operand. It owns nothing. Make one with the four functions below. */
typedef struct devbuf_piece {
  uint32_t size;
  uint32_t form;
  const devbuf_memory* memory;
  uintptr_t start; /* an address, or an offset into `memory` */
  ptrdiff_t nbytes;
} devbuf_piece;
enum { DEVBUF_BYTES = 1, DEVBUF_CONST_BYTES = 2, DEVBUF_WHOLE = 3, DEVBUF_PART = 4 };

/* Memory of any kind that you vouch for. devbuf cannot hold it: keep pinned and GPU memory alive
 * until the work is over. At each use devbuf asks the driver what kind of memory it is. For pinned
 * and GPU memory, wrap() asks only once. */
static inline devbuf_piece devbuf_bytes(void* data, ptrdiff_t nbytes) {
  const devbuf_piece piece = {sizeof(devbuf_piece), DEVBUF_BYTES, NULL, (uintptr_t)data, nbytes};
  return piece;
}

/* Like devbuf_bytes(), but refused as a destination. */
static inline devbuf_piece devbuf_const_bytes(const void* data, ptrdiff_t nbytes) {
  const devbuf_piece piece = {sizeof(devbuf_piece), DEVBUF_CONST_BYTES, NULL, (uintptr_t)data,
                              nbytes};
  return piece;
}

/* All of `memory`, with its element type and strides. Queued work takes a hold of its own. */
static inline devbuf_piece devbuf_whole(const devbuf_memory* memory) {
  const devbuf_piece piece = {sizeof(devbuf_piece), DEVBUF_WHOLE, memory, 0, 0};
  return piece;
}

/* Raw bytes within C-contiguous `memory`, held in the same way. */
static inline devbuf_piece devbuf_part(const devbuf_memory* memory, ptrdiff_t offset,
                                       ptrdiff_t nbytes) {
  const devbuf_piece piece = {sizeof(devbuf_piece), DEVBUF_PART, memory, (uintptr_t)offset, nbytes};
  return piece;
}

/* Runs once, without the GIL, on any thread but the driver's. That may be inside one of your devbuf
 * calls, so it must not take a lock that you hold around such a call. It may call CUDA, release()
 * and stream_release(). */
typedef void (*devbuf_deleter)(void* context);

/* Runs once, without the GIL, on a thread that devbuf keeps for these. It may call CUDA and devbuf,
 * but other callbacks wait for it. `error` is null on success, and lives until it returns. Once
 * Python has run its atexit handlers, no callback or deleter runs, so do not wait for one then. */
typedef void (*devbuf_callback)(void* context, ptrdiff_t moved, const devbuf_error* error);

typedef struct devbuf_api devbuf_api;
struct devbuf_api {
  uint32_t abi_major;
  uint32_t size;
  const char* version; /* of the package */

  /* --- These need the GIL. They fail as Python's own do: null or -1, with an exception set. --- */

  /* Describes any operand, and holds its export. You own the result. `stream` is put behind the
   * operand's producer, and behind devbuf's queued work on a Buffer or Array; if it is null, the
   * calling thread waits for those. If the operand is a PyTorch tensor whose bytes are later freed
   * or moved, each use of the result is a DEVBUF_VALUE_ERROR. */
  devbuf_memory* (*describe)(const devbuf_api* api, PyObject* operand, const devbuf_stream* stream,
                             uint32_t flags);
  /* Like release(), but if no queued work holds the Python export, that is released before this
   * returns. It cannot fail, and keeps any exception that is set. */
  void (*release_now)(devbuf_memory* memory);
  /* Reads a `stream=` argument, and holds the object. You own `*out`, which is null for None. */
  int (*stream_from_object)(const devbuf_api* api, PyObject* object, devbuf_stream** out);
  /* A new reference to a Buffer that shares C-contiguous `memory`, which stays yours. */
  PyObject* (*make_buffer)(const devbuf_api* api, const devbuf_memory* memory);
  /* wrap() and make_buffer() in one. The deleter runs even if this fails. */
  PyObject* (*wrap_buffer)(const devbuf_api* api, const devbuf_piece* bytes, devbuf_deleter deleter,
                           void* context);
  /* Sets the exception that matches a failed call's error, and returns null. */
  PyObject* (*raise_error)(const devbuf_api* api, const devbuf_error* error);

  /* --- The rest do not need the GIL, and any thread may call them. Release the GIL around those
   * that return a status, inspect() aside, since they can block; Ctrl-C does not end their waits. A
   * call that is refused has written nothing but `error`, which may be null. --- */

  /* Uninitialised bytes, ready for any stream. You own `*out`. On cpu every kind is DEVBUF_HOST. */
  devbuf_status (*allocate)(ptrdiff_t nbytes, int32_t device, int32_t kind, devbuf_memory** out,
                            devbuf_error* error);
  /* Takes over your devbuf_bytes() or devbuf_const_bytes(). You own `*out`. The deleter, if any,
   * runs soon after the last hold has gone, or at once if this fails. */
  devbuf_status (*wrap)(const devbuf_piece* bytes, devbuf_deleter deleter, void* context,
                        devbuf_memory** out, devbuf_error* error);
  /* An array within a C-contiguous piece, sharing its hold. You own `*out`. `dtype` is a name or a
   * typestr; null `strides` mean C order. */
  devbuf_status (*view)(const devbuf_piece* piece, const char* dtype, int32_t ndim,
                        const ptrdiff_t* shape, const ptrdiff_t* strides, devbuf_memory** out,
                        devbuf_error* error);
  /* Fills in `*out`. It never blocks. */
  devbuf_status (*inspect)(const devbuf_memory* memory, devbuf_info* out, devbuf_error* error);
  /* Gives up your hold; null is fine. The memory is freed once queued work and Buffers are done
   * with it. It never blocks: an export is given back a moment later, in the background. */
  void (*release)(devbuf_memory* memory);
  /* release(), once the work now on `stream`, your own kernels included, is over. Null means
   * the legacy default stream. If this fails, `memory` is still yours. */
  devbuf_status (*release_after)(devbuf_memory* memory, const devbuf_stream* stream,
                                 devbuf_error* error);

  /* A new non-blocking stream. You own `*out`. */
  devbuf_status (*stream_create)(int32_t device, devbuf_stream** out, devbuf_error* error);
  /* A stream over a CUstream or cudaStream_t, which you keep alive while you use `*out`. `device`
   * may be DEVBUF_DEFAULT_DEVICE, which leaves it to the handle or to each call's operands. */
  devbuf_status (*stream_wrap)(void* handle, int32_t device, devbuf_stream** out,
                               devbuf_error* error);
  /* Gives up the stream; null is fine. Queued work goes on. It never blocks. */
  void (*stream_release)(devbuf_stream* stream);
  /* The CUstream, for your own kernels; null on cpu and for a null `stream`. It lives as long as
   * `stream`. This waits for started writes and reads, which your kernels could overtake. */
  devbuf_status (*stream_handle)(const devbuf_stream* stream, void** out, devbuf_error* error);
  /* The stream's device. For a null `stream`, this thread's default device. */
  devbuf_status (*stream_device)(const devbuf_stream* stream, int32_t* out, devbuf_error* error);
  /* Puts later work on `stream` behind the work that is now on `earlier`. */
  devbuf_status (*stream_wait)(const devbuf_stream* stream, const devbuf_stream* earlier,
                               devbuf_error* error);
  /* Sets `*out` to whether all the stream's work is over. */
  devbuf_status (*stream_done)(const devbuf_stream* stream, int* out, devbuf_error* error);
  /* Waits for the stream's work so far. Python exports that it held are released soon after. */
  devbuf_status (*stream_synchronize)(const devbuf_stream* stream, devbuf_error* error);
  /* Calls back once the stream's work so far is over or has failed; never, if this call fails. */
  devbuf_status (*stream_notify)(const devbuf_stream* stream, devbuf_callback callback,
                                 void* context, devbuf_error* error);

  /* The operations, with the rules of the Python ones. They borrow their arguments for the call.
   * With a null `stream` they are finished on return; otherwise only pageable memory is. */

  /* Repeats `width` bytes of host memory, 1 to 256. */
  devbuf_status (*fill)(const devbuf_piece* dst, const void* pattern, ptrdiff_t width,
                        const devbuf_stream* stream, devbuf_error* error);
  devbuf_status (*copy)(const devbuf_piece* dst, const devbuf_piece* src,
                        const devbuf_stream* stream, devbuf_error* error);
  /* For gather() and scatter(), `moved` may be null. */
  devbuf_status (*gather)(const devbuf_piece* dst, const devbuf_piece* srcs, ptrdiff_t count,
                          const devbuf_stream* stream, ptrdiff_t* moved, devbuf_error* error);
  devbuf_status (*scatter)(const devbuf_piece* dsts, ptrdiff_t count, const devbuf_piece* src,
                           const devbuf_stream* stream, ptrdiff_t* moved, devbuf_error* error);
  devbuf_status (*copy_batch)(const devbuf_piece* dsts, const devbuf_piece* srcs, ptrdiff_t count,
                              const devbuf_stream* stream, devbuf_error* error);
  /* dsts[k][dst_index[i]] = srcs[k][src_index[i]] along axis 0, for each of `layers` pairs and each
   * of `count` indices. view() gives raw memory its blocks. */
  devbuf_status (*copy_blocks)(const devbuf_piece* dsts, const ptrdiff_t* dst_index,
                               const devbuf_piece* srcs, const ptrdiff_t* src_index,
                               ptrdiff_t layers, ptrdiff_t count, const devbuf_stream* stream,
                               devbuf_error* error);

  /* A gather into `dst` from `*position` on, which never waits for the stream and stops short only
   * where `dst` ends. It moves `*position` on before it can call back. Leave the pieces' memory
   * alone, and keep what devbuf cannot hold, until the callback. If this fails there is none. */
  devbuf_status (*start_write)(const devbuf_piece* dst, ptrdiff_t* position,
                               const devbuf_piece* srcs, ptrdiff_t count,
                               const devbuf_stream* stream, devbuf_callback callback, void* context,
                               devbuf_error* error);
  /* Like start_write(), but a scatter from `src`. */
  devbuf_status (*start_read)(const devbuf_piece* src, ptrdiff_t* position,
                              const devbuf_piece* dsts, ptrdiff_t count,
                              const devbuf_stream* stream, devbuf_callback callback, void* context,
                              devbuf_error* error);

  /* copy_batch() and gather() with Python's cast=True: each element is converted to its
   * destination's type. The pieces need types, so make them with devbuf_whole(). */
  devbuf_status (*copy_cast)(const devbuf_piece* dsts, const devbuf_piece* srcs, ptrdiff_t count,
                             const devbuf_stream* stream, devbuf_error* error);
  devbuf_status (*gather_cast)(const devbuf_piece* dst, const devbuf_piece* srcs, ptrdiff_t count,
                               const devbuf_stream* stream, ptrdiff_t* moved, devbuf_error* error);

  /* Python's Buffer.open(), of `path`, or if that is null of `descriptor`, which stays yours. With
   * `nbytes` -1 it covers the whole file. You own `*out`, which every operation takes. */
  devbuf_status (*open_file)(const char* path, int descriptor, int32_t mode, ptrdiff_t nbytes,
                             int32_t cache, devbuf_memory** out, devbuf_error* error);
  /* Waits for devbuf's queued writes to the file, and reports their failure, which release()
   * cannot. Unless `durable` is 0, it then has them reach the disk. Other memory needs nothing. */
  devbuf_status (*flush)(const devbuf_memory* memory, int durable, devbuf_error* error);

  /* Prepares copy_batch() of `count` pairs, or unless `cast` is 0 copy_cast(), and `fills` fills.
   * Each of `patterns` is devbuf_const_bytes() of host memory, which is read now. You own `*out`,
   * which has holds of its own. It cannot hold a bare address: keep that while you use the batch.
   */
  devbuf_status (*batch_create)(const devbuf_piece* dsts, const devbuf_piece* srcs, ptrdiff_t count,
                                int cast, const devbuf_piece* filled, const devbuf_piece* patterns,
                                ptrdiff_t fills, devbuf_batch** out, devbuf_error* error);
  /* Runs the batch, in no particular order, on the sources' present contents. It does not wait for
   * their producers: describe() did that once. */
  devbuf_status (*batch_run)(const devbuf_batch* batch, const devbuf_stream* stream,
                             devbuf_error* error);
  /* Gives up the batch; null is fine. Queued runs go on. It never blocks. */
  void (*batch_release)(devbuf_batch* batch);

  /* Sets `*out` to zlib's CRC-32 of the piece's bytes in C order. It waits even on a stream. */
  devbuf_status (*crc32)(const devbuf_piece* src, const devbuf_stream* stream, uint32_t* out,
                         devbuf_error* error);
  /* crc32() of each of `count` pieces. `out` has room for that many numbers. */
  devbuf_status (*crc32_batch)(const devbuf_piece* srcs, ptrdiff_t count,
                               const devbuf_stream* stream, uint32_t* out, devbuf_error* error);
};

/* devbuf_import() for an extension that can do with the table's first `size` bytes. */
static inline const devbuf_api* devbuf_import_version(uint32_t abi_major, size_t size) {
  const devbuf_api* api = NULL;
  PyObject* const module = PyImport_ImportModule("devbuf._native");
  PyObject* const capsule = module ? PyObject_GetAttrString(module, "_C_API") : NULL;
  if (capsule) api = (const devbuf_api*)PyCapsule_GetPointer(capsule, "devbuf._native._C_API");
  Py_XDECREF(capsule);
  if (api && (api->abi_major != abi_major || api->size < size)) {
    PyErr_Format(PyExc_ImportError,
                 "this extension needs version %u of devbuf's C interface, with a table of %zu "
                 "bytes, but devbuf %s has version %u, with %u bytes; %s",
                 (unsigned)abi_major, size, api->version, (unsigned)api->abi_major,
                 (unsigned)api->size,
                 api->abi_major > abi_major ? "rebuild the extension" : "upgrade devbuf");
    api = NULL;
  }
  if (!api) Py_XDECREF(module); /* otherwise kept, since the table lives in it */
  return api;
}

/* Needs the GIL. The result is good for the life of the process, in any translation unit and on any
 * thread. On failure it is null, with an exception set. */
static inline const devbuf_api* devbuf_import(void) {
  return devbuf_import_version(DEVBUF_ABI_MAJOR, sizeof(devbuf_api));
}

/* NOLINTEND(modernize-*,performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif

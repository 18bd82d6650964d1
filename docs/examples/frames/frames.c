/* gather(frames) joins a list of operands into a new devbuf.Buffer, on a thread of its own. */
#include <devbuf/devbuf.h>
#include <pthread.h>

static const devbuf_api* api;

typedef struct {
  devbuf_memory** held;
  devbuf_piece* pieces;
  Py_ssize_t count;
  ptrdiff_t nbytes;
  int32_t device;
  devbuf_memory* joined;
  devbuf_error error;
} message;

/* Python has never seen this thread. */
static void* join_frames(void* context) {
  message* const it = context;
  if (api->allocate(it->nbytes, it->device, DEVBUF_DEVICE, &it->joined, &it->error) == DEVBUF_OK) {
    const devbuf_piece dst = devbuf_whole(it->joined);
    api->gather(&dst, it->pieces, it->count, NULL, NULL, &it->error);
  }
  return NULL;
}

static int hold_frames(message* it, PyObject* frames) {
  for (; it->count < PyTuple_Size(frames); ++it->count) {
    devbuf_info info = DEVBUF_INFO_INIT;
    devbuf_memory* const frame = api->describe(api, PyTuple_GetItem(frames, it->count), NULL, 0);
    if (!frame) return -1;
    api->inspect(frame, &info, NULL);
    it->held[it->count] = frame;
    it->pieces[it->count] = devbuf_whole(frame);
    it->nbytes += info.nbytes;
  }
  return 0;
}

static PyObject* join_on_thread(message* it) {
  pthread_t thread;
  PyThreadState* const saved = PyEval_SaveThread();
  int refused = 0;
  /* Asked here, since the current GPU belongs to the thread. */
  if (api->stream_device(NULL, &it->device, &it->error) == DEVBUF_OK) {
    refused = pthread_create(&thread, NULL, join_frames, it);
    if (!refused) pthread_join(thread, NULL);
  }
  PyEval_RestoreThread(saved);
  if (refused) return PyErr_Format(PyExc_RuntimeError, "no thread could be started");
  return it->error.status == DEVBUF_OK ? api->make_buffer(api, it->joined)
                                       : api->raise_error(api, &it->error);
}

static PyObject* gather(PyObject* module, PyObject* iterable) {
  (void)module;
  PyObject* const frames = PySequence_Tuple(iterable);
  if (!frames) return NULL;
  const size_t count = (size_t)PyTuple_Size(frames);
  message it = {.held = PyMem_Malloc(count * sizeof(devbuf_memory*)),
                .pieces = PyMem_Malloc(count * sizeof(devbuf_piece)),
                .error = DEVBUF_ERROR_INIT};
  PyObject* result = NULL;
  if (!it.held || !it.pieces) {
    PyErr_NoMemory();
  } else if (hold_frames(&it, frames) == 0) {
    result = join_on_thread(&it);
  }
  while (it.count > 0) api->release_now(it.held[--it.count]);
  api->release_now(it.joined);
  PyMem_Free(it.held);
  PyMem_Free(it.pieces);
  Py_DECREF(frames);
  return result;
}

static PyMethodDef methods[] = {{"gather", gather, METH_O, "Joins the frames into a new Buffer."},
                                {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "frames", .m_methods = methods};

PyMODINIT_FUNC PyInit_frames(void) {
  api = devbuf_import();
  return api ? PyModuleDef_Init(&definition) : NULL;
}

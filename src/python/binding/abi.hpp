// The limited API of Python 3.9, and the few later additions to the stable ABI that devbuf uses.
// 3.9 and 3.10 export all of them, with the layouts that 3.11 made official.
// Free-threaded Python has no stable ABI, so there its own headers declare everything.
#pragma once

#include <Python.h>
#include <structmember.h>

#ifndef Py_GIL_DISABLED
static_assert(Py_LIMITED_API == 0x03090000);

// NOLINTBEGIN: these are CPython's names.
#ifndef METH_FASTCALL
#define METH_FASTCALL 0x80
#endif
#ifndef Py_TPFLAGS_IMMUTABLETYPE
#define Py_TPFLAGS_IMMUTABLETYPE (1UL << 8)
#endif
#ifndef Py_bf_getbuffer
#define Py_bf_getbuffer 1
#define Py_bf_releasebuffer 2
#endif

extern "C" {

struct Py_buffer {
  void* buf;
  PyObject* obj;
  Py_ssize_t len;
  Py_ssize_t itemsize;
  int readonly;
  int ndim;
  char* format;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  Py_ssize_t* suboffsets;
  void* internal;
};

PyAPI_FUNC(int) PyObject_CheckBuffer(PyObject* object);
PyAPI_FUNC(int) PyObject_GetBuffer(PyObject* object, Py_buffer* view, int flags);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer* view);
PyAPI_FUNC(const char*) PyUnicode_AsUTF8AndSize(PyObject* text, Py_ssize_t* size);
}
// NOLINTEND
#endif

namespace devbuf::python::buffer_flags {
inline constexpr int simple = 0;
inline constexpr int writable = 0x1;
inline constexpr int format = 0x4;
inline constexpr int shape = 0x8;
inline constexpr int strides = 0x10 | shape;
inline constexpr int c_contiguous = 0x20 | strides;
inline constexpr int f_contiguous = 0x40 | strides;
inline constexpr int any_contiguous = 0x80 | strides;
}  // namespace devbuf::python::buffer_flags

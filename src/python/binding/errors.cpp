#include "python/binding/errors.hpp"

#include <new>

namespace devbuf::python {
namespace {

PyObject* class_for(state& module, failure kind) noexcept {
  switch (kind) {
    case failure::type: return PyExc_TypeError;
    case failure::value: return PyExc_ValueError;
    case failure::overflow: return PyExc_OverflowError;
    case failure::index: return PyExc_IndexError;
    case failure::buffer: return PyExc_BufferError;
    case failure::attribute: return PyExc_AttributeError;
    case failure::end_of_data: return PyExc_EOFError;
    case failure::cuda: return module[cls::cuda_error].get();
    case failure::memory: return module[cls::out_of_memory_error].get();
    case failure::system: return PyExc_OSError;
    case failure::runtime:
    case failure::exiting: break;
  }
  return PyExc_RuntimeError;
}

// Tells the Python exception that is set which piece it was raised for.
void note_piece(const char* list, std::size_t index) {
  const std::string note = concat("devbuf: raised for ", piece_label(list, index));
  saved_exception current = saved_exception::fetch();
  try {
    const ref instance = current.instance();
    ref notes = optional_attribute(instance.get(), "__notes__");
    if (!notes) notes = steal(PyList_New(0));
    check(PyList_Append(notes.get(), to_python(note).get()));
    check(PyObject_SetAttrString(instance.get(), "__notes__", notes.get()));
    check(PyObject_SetAttrString(instance.get(), "piece", to_python(index).get()));
  } catch (const python_error&) {
    PyErr_Clear();
  }
  current.restore();
}

// OSError itself picks the subclass for the errno, such as FileNotFoundError.
ref make_os_error(const error& problem) {
  const file_status& file = problem.file();
  const ref path = file.path.empty() ? none() : steal(PyUnicode_DecodeFSDefault(file.path.c_str()));
  return call(PyExc_OSError, to_python(file.number).get(), to_python(problem.what()).get(),
              path.get());
}

ref add_exception(PyObject* module, const char* name, const char* doc, const ref& bases, int code,
                  const char* code_name) {
  const ref defaults = steal(PyDict_New());
  set_item(defaults, "code", code);
  set_item(defaults, "name", code_name);
  ref type = steal(
      PyErr_NewExceptionWithDoc(concat("devbuf.", name).c_str(), doc, bases.get(), defaults.get()));
  check(PyObject_SetAttrString(module, name, type.get()));
  return type;
}

}  // namespace

void add_exceptions(PyObject* module) {
  state& self = state_of(module);
  self[cls::cuda_error] = add_exception(
      module, "CudaError", "The CUDA driver failed or is missing. `code` and `name` are its own.",
      ref::borrow(PyExc_RuntimeError), 999, "CUDA_ERROR_UNKNOWN");
  self[cls::out_of_memory_error] =
      add_exception(module, "OutOfMemoryError", "There is not enough memory of the kind asked for.",
                    tuple_of(self[cls::cuda_error], ref::borrow(PyExc_MemoryError)), 2,
                    "CUDA_ERROR_OUT_OF_MEMORY");
}

void raise(state& module, const error& problem) {
  if (problem.kind() == failure::exiting) park_if_daemon();  // rather than print a traceback
  PyErr_Clear();
  PyObject* const type = class_for(module, problem.kind());
  const ref instance = problem.kind() == failure::system
                           ? make_os_error(problem)
                           : call(type, to_python(problem.what()).get());
  if (const driver_status& status = problem.status(); status.code != 0) {
    check(PyObject_SetAttrString(instance.get(), "code", to_python(status.code).get()));
    check(PyObject_SetAttrString(instance.get(), "name", to_python(status.name).get()));
  }
  if (problem.piece)
    check(PyObject_SetAttrString(instance.get(), "piece", to_python(*problem.piece).get()));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(instance.get())), instance.get());
}

void raise_current(state& module, const char* operation) noexcept {
  try {
    try {
      throw;
    } catch (const error& problem) {
      error named = problem;
      named.prefix(operation);
      raise(module, named);
    }
  } catch (const python_error&) {
    return;
  } catch (const std::bad_alloc&) {
    PyErr_Format(class_for(module, failure::memory), "%s: out of host memory", operation);
  } catch (const std::exception& problem) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", operation, problem.what());
  }
}

ref exception_from(state& module, const char* operation, const std::exception_ptr& problem) {
  try {
    std::rethrow_exception(problem);
  } catch (...) {
    raise_current(module, operation);
  }
  return saved_exception::fetch().instance();
}

void rethrow_at(const char* list, std::size_t index) {
  try {
    throw;
  } catch (error& problem) {
    problem.prefix_piece(list, index);
    throw;
  } catch (const python_error&) {
    note_piece(list, index);
    throw;
  }
}

void refuse_type(const char* what, const char* expected, PyObject* got) {
  fail(failure::type, what, " must be ", expected, ", not ", type_name(got));
}

}  // namespace devbuf::python

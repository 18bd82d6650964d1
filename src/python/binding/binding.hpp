// Presents C++ structs and functions as Python's heap types, methods and attributes.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <tuple>

#include "python/binding/arguments.hpp"

namespace devbuf::python {

// The start of every object of ours, which the GIL or an object_guard guards. A struct that derives
// from it names its Python class as `type_id`, and has a `traverse` method if the garbage collector
// should see it.
struct instance {
  PyObject head;
  state* module;  // kept alive through the type
  PyObject* weak_references;

  PyObject* object() noexcept { return &head; }
  ref self() noexcept { return ref::borrow(&head); }
};

template <class T>
T& as(PyObject* object) noexcept {
  note_leaving_python();  // the object has just come from Python
  return static_cast<T&>(*reinterpret_cast<instance*>(object));
}

// Null if the object is of another class.
template <class T>
T* as_if(state& module, PyObject* object) noexcept {
  return Py_TYPE(object) == module.type(T::type_id) ? &as<T>(object) : nullptr;
}

// Points to one of our objects or is null, and guards the object for as long as it lives.
template <class T>
class guarded {
 public:
  explicit guarded(T* object) noexcept
      : object_(object), guard_(object ? object->object() : nullptr) {}
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  T* object_;
  [[no_unique_address]] object_guard guard_;
};

// The entry of a method or a slot, which guards its object while the body runs. A slot that does
// not return an object gives the value that means failure.
template <class Body, class... Error>
[[gnu::always_inline]] inline auto method_entry(PyObject* self, const char* operation, Body body,
                                                Error... on_error) noexcept {
  return entry(*as<instance>(self).module, operation, on_error..., [&] {
    const object_guard guard(self);
    return body();
  });
}

// A new object, owned until it is returned to Python.
template <class T>
class fresh : public ref {
 public:
  explicit fresh(state& module) : ref(allocate(module)) {}
  T* operator->() const noexcept { return &as<T>(get()); }
  T& operator*() const noexcept { return as<T>(get()); }

 private:
  static ref allocate(state& module) {
    PyTypeObject* const type = module.type(T::type_id);
    PyObject* object = nullptr;
    if constexpr (requires { &T::traverse; }) {
      object = PyObject_GC_New(PyObject, type);  // tracked later, if it comes to hold anything
    } else {
      object = PyObject_New(PyObject, type);
    }
    if (!object) throw python_error{};
    note_leaving_python();
    const PyObject head = *object;
    instance& made = *new (object) T;
    made = {head, &module, nullptr};
    return ref::adopt(object);
  }
};

template <class T>
void deallocate(PyObject* object) noexcept {
  constexpr bool collected = requires { &T::traverse; };
  const release_scope releases(true);
  T& self = as<T>(object);
  PyTypeObject* const type = Py_TYPE(object);
  if constexpr (collected) PyObject_GC_UnTrack(object);
  if (free_threaded || self.weak_references) PyObject_ClearWeakRefs(object);
  unpinning when = unpinning::later;
  intrusive_ptr<memory_owner> owner;
  int ordinal = 0;
  if constexpr (requires { self.when_to_unpin(); }) {
    when = self.when_to_unpin();
    owner = std::move(self.owner);
    ordinal = self.array.ordinal;
  }
  std::destroy_at(&self);
  note_entering_python();
  if (collected) {
    PyObject_GC_Del(object);
  } else {
    PyObject_Free(object);
  }
  decref(reinterpret_cast<PyObject*>(type));
  give_up(std::move(owner), ordinal, when);
}

// A bound function's first parameter is its object for a method, `state&` for a function of the
// module, or class_state for a class method.
struct class_state {
  state& module;
};

// Turns Python's `self` into that first parameter.
template <class Self>
struct receiver {
  static Self& from(PyObject* self) noexcept { return as<std::remove_const_t<Self>>(self); }
  static state& module(PyObject* self) noexcept { return *as<instance>(self).module; }
  static PyObject* to_guard(PyObject* self) noexcept { return self; }
};
template <>
struct receiver<state> {
  static state& from(PyObject* self) noexcept { return state_of(self); }
  static state& module(PyObject* self) noexcept { return state_of(self); }
  static PyObject* to_guard(PyObject* /*self*/) noexcept { return nullptr; }
};
template <>
struct receiver<class_state> {
  static class_state from(PyObject* self) noexcept { return {module(self)}; }
  static state& module(PyObject* self) noexcept {
    return *static_cast<state*>(PyType_GetModuleState(reinterpret_cast<PyTypeObject*>(self)));
  }
  static PyObject* to_guard(PyObject* /*self*/) noexcept { return nullptr; }
};

template <class Result, class Self, class... Rest>
receiver<std::remove_cvref_t<Self>> receiver_of(Result (*)(Self, Rest...));

template <auto Function>
using receiver_for = decltype(receiver_of(Function));

template <const auto& Signature, auto Function>
PyObject* fastcall(PyObject* self, PyObject* const* args, Py_ssize_t count,
                   PyObject* keywords) noexcept {
  state& module = receiver_for<Function>::module(self);
  return entry(module, Signature.name, [&] {
    const object_guard guard(receiver_for<Function>::to_guard(self));
    return std::apply(
        [&](auto... bound) { return Function(receiver_for<Function>::from(self), bound...); },
        bind(module, Signature, args, count, keywords));
  });
}

// "fill" for "Buffer.fill".
inline const char* short_name(const char* name) noexcept {
  return name + (std::string_view(name).rfind('.') + 1);
}

// Defines a function, a method or a class method; the type of Function's first parameter says
// which. Text is its signature, such as "Buffer.fill($self, /, value, *, stream=None)".
template <literal Text, auto Function, literal Doc>
PyMethodDef def() noexcept {
  constexpr bool on_class = std::is_same_v<receiver_for<Function>, receiver<class_state>>;
  const auto call = reinterpret_cast<void (*)()>(&fastcall<signature_in<Text>, Function>);
  return {short_name(name_in<Text>.data()), reinterpret_cast<PyCFunction>(call),
          METH_FASTCALL | METH_KEYWORDS | (on_class ? METH_CLASS : 0), docstring<Text, Doc>.data()};
}

template <literal Text, auto Function>
PyObject* construct(PyObject* type, PyObject* args, PyObject* keywords) noexcept {
  state& module = receiver<class_state>::module(type);
  return entry(module, signature_in<Text>.name, [&] {
    constexpr const auto& wanted = signature_in<Text>;
    std::array<PyObject*, wanted.parameters.size()> bound{};
    bind_tuple(module, {wanted.parameters, wanted.required, wanted.positional}, args, keywords,
               bound.data());
    return std::apply([&](auto... each) { return Function(module, each...); }, bound);
  });
}

// A class's docstring, and what calling the class does. With no function, it cannot be called.
struct constructor {
  const char* doc;
  ternaryfunc function = nullptr;
};

template <literal Text, auto Function, literal Doc>
constructor init() noexcept {
  return {docstring<Text, Doc>.data(), construct<Text, Function>};
}

// A type slot that takes objects and returns one, such as repr. `Name` starts its error messages.
template <literal Name, auto Function, class... Objects>
PyObject* slot_call(PyObject* self, Objects... others) noexcept {
  return method_entry(self, Name.chars,
                      [&] { return Function(receiver_for<Function>::from(self), others...); });
}

// The slot of len(), for a Function that takes the object.
template <auto Function>
Py_ssize_t slot_length(PyObject* self) noexcept {
  const auto length = [&] {
    return static_cast<Py_ssize_t>(Function(receiver_for<Function>::from(self)));
  };
  return method_entry(self, "len", length, Py_ssize_t{-1});
}

// Defines a method that takes any number of positional arguments, which Function gets as a tuple.
template <literal Text, auto Function, literal Doc>
PyMethodDef def_variadic() noexcept {
  const PyCFunction call = [](PyObject* self, PyObject* arguments) noexcept {
    return method_entry(self, name_in<Text>.data(),
                        [&] { return Function(receiver_for<Function>::from(self), arguments); });
  };
  return {short_name(name_in<Text>.data()), call, METH_VARARGS, docstring<Text, Doc>.data()};
}

// A read-only attribute. `Getter` is a lambda without captures, which takes the object.
template <class T, class Getter>
PyGetSetDef property(const char* name, Getter /*getter*/, const char* doc) noexcept {
  const auto get = [](PyObject* self, void* label) noexcept {
    return method_entry(self, static_cast<const char*>(label),
                        [&] { return Getter{}(as<T>(self)); });
  };
  return {name, get, nullptr, doc, const_cast<char*>(name)};
}

template <class Target>
PyType_Slot slot(int which, Target* target) noexcept {
  return {which, const_cast<void*>(reinterpret_cast<const void*>(target))};
}

// What add_type needs to know about a C++ struct.
struct type_description {
  cls id;
  const char* name;  // "devbuf.Buffer"
  constructor make;
  std::size_t size;
  destructor deallocate;
  traverseproc traverse;
};

void add_type(PyObject* module, const type_description& type,
              std::initializer_list<PyType_Slot> slots);

template <class T>
void add_type(PyObject* module, const char* name, constructor make,
              std::initializer_list<PyType_Slot> slots) {
  traverseproc traverse = nullptr;
  if constexpr (requires { &T::traverse; }) {
    traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      return as<T>(self).traverse(visit, arg);
    };
  }
  add_type(module, {T::type_id, name, make, sizeof(T), deallocate<T>, traverse}, slots);
}

// Each of these adds its classes and functions to the module, from python/types or python/ops.
void add_array_type(PyObject* module);
void add_batch_type(PyObject* module);
void add_batches(PyObject* module);
void add_buffer_type(PyObject* module);
void add_completion_queue_type(PyObject* module);
void add_cursor_type(PyObject* module);
void add_devices(PyObject* module);
void add_event_type(PyObject* module);
void add_operations(PyObject* module);
void add_recorder_type(PyObject* module);
void add_sharing(PyObject* module);
void add_ssize_array_type(PyObject* module);
void add_stream_type(PyObject* module);

}  // namespace devbuf::python

#include "python/types/sharing.hpp"

#include <cstring>

#include "core/plan/checks.hpp"
#include "python/types/arrays.hpp"
#include "python/types/buffers.hpp"

namespace devbuf::python {
namespace {

// What a token or a handle holds. Unlike a Buffer it never unpins as it is freed, which could stall
// the sharing thread. It never changes.
struct shared_object : instance {
  static constexpr cls type_id = cls::shared_memory;
  intrusive_ptr<shared_memory> memory;
};

ref glue(const char* name) {
  return attribute(steal_from([] { return PyImport_ImportModule("devbuf._sharing"); }).get(), name);
}

// Waits for devbuf's queued work on the bytes, and gives their offset in the memory.
std::size_t prepare_to_send(memory_object& self) {
  self.begin_export({});
  self.check_open();  // another thread may have closed it during the wait
  return self.array.data - self.shared->start();
}

ref map_shared(state& module, PyObject* number, PyObject* encoded) {
  shared_facts facts{};
  if (!PyBytes_Check(encoded) || std::cmp_not_equal(PyBytes_Size(encoded), sizeof facts))
    fail(failure::value, "the other process runs another version of devbuf");
  std::memcpy(&facts, PyBytes_AsString(encoded), sizeof facts);
  const int given = check(PyObject_AsFileDescriptor(number));
  fresh<buffer_object> made(module);
  hold_shared(*made,
              without_gil([&](cancel_token&) { return shared_memory::attach(given, facts); }),
              facts.size);
  return made;
}

ref buffer_over_all(state& module, PyObject* object) {
  const auto* const offered = as_if<shared_object>(module, object);
  if (!offered) refuse_type("obj", "a SharedMemory", object);
  fresh<buffer_object> made(module);
  hold_shared(*made, offered->memory, offered->memory->facts().size);
  return tuple_of(made->self(), made->allocation);
}

ref unreceived(state& /*module*/) { return call(glue("unreceived").get()); }

buffer_object& whole_from(state& module, PyObject* object, std::size_t offset, std::size_t size) {
  auto* const whole = as_if<buffer_object>(module, object);
  if (!whole || !whole->shared) refuse_type("obj", "a shareable Buffer", object);
  if (offset > whole->array.nbytes || size > whole->array.nbytes - offset)
    fail(failure::value, "the handle is damaged: it reaches outside its memory");
  return *whole;
}

// Like shared_array(), rebuilds what was sent as a part of `object`, a Buffer of all the memory.
ref shared_buffer(state& module, PyObject* object, PyObject* offset, PyObject* nbytes,
                  PyObject* readonly, PyObject* first) {
  const std::size_t start = to_size(offset, "offset");
  const std::size_t size = to_size(nbytes, "nbytes");
  const object_guard guard(object);
  buffer_object& whole = whole_from(module, object, start, size);
  auto made = buffer_over(module, whole.array, start, size);
  made->hold_memory_of(whole);
  made->array.readonly = readonly == Py_True;
  made->first = first == Py_True;
  return made;
}

ref shared_array(state& module, PyObject* object, PyObject* offset, PyObject* type, PyObject* shape,
                 PyObject* strides, PyObject* readonly) {
  const std::size_t start = to_size(offset, "offset");
  const object_guard guard(object);
  buffer_object& whole = whole_from(module, object, 0, 0);
  auto made = derive_array(whole);
  made->array.data += start;
  made->array.readonly = readonly == Py_True;
  read_layout(made->array, type, shape, strides);
  check_within(made->array, whole.array.span(), "memory");
  return made;
}

// The arguments of shared_buffer() or shared_array(), or None if the memory is not shareable. The
// first is the Allocation, which the receiver gets as a Buffer of all the memory.
ref arguments_to_send(state& module, PyObject* object) {
  const auto ours = as_memory(module, object);
  if (!ours || !ours->shared) return none();
  const std::size_t offset = prepare_to_send(*ours);
  const view& array = ours->array;
  if (const auto* const buffer = as_if<buffer_object>(module, object))
    return tuple_of(ours->allocation, offset, array.nbytes, array.readonly, buffer->first);
  return tuple_of(ours->allocation, offset, stored_type(array), array.shape,
                  array.c_contiguous ? none() : to_python(array.strides), array.readonly);
}

ref encoded_facts(const shared_object& self) {
  const shared_facts& facts = self.memory->facts();
  return steal(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&facts), sizeof facts));
}

}  // namespace

void hold_shared(buffer_object& made, intrusive_ptr<shared_memory> memory, std::size_t size) {
  memory->describe(made.array, size);
  made.owner = memory;
  fresh<shared_object> offered(*made.module);
  offered->memory = std::move(memory);
  made.allocation = call(glue("Allocation").get(), offered.get());
  made.shared = offered->memory.get();
  made.first = true;
}

void stop_sharing(buffer_object& self) {
  // The last Buffer over the memory revokes everything too, since afterwards nothing could.
  const bool all = self.first || Py_REFCNT(self.allocation.get()) == 1;
  const ref allocation = self.allocation;
  if (all) {
    call_method(allocation.get(), "revoke_all");
  } else if (const ref token = self.token) {
    call_method(allocation.get(), "revoke", token.get());
  }
  // Clear these last, so that a close() that was interrupted can be repeated.
  self.token = {};
  self.allocation = {};
}

ref share_buffer(buffer_object& self) {
  self.check_open();
  if (!self.shared) fail(failure::value, "the Buffer was not made with shareable=True");
  const std::size_t offset = prepare_to_send(self);
  const ref allocation = self.allocation;
  const ref before = self.token ? self.token : none();
  const ref token = call_method(allocation.get(), "share", before.get(),
                                tuple_of(offset, self.array.nbytes, self.array.readonly).get());
  // Another thread may have closed the Buffer meanwhile, or shared it first.
  const bool overtaken =
      self.token && self.token.get() != before.get() && self.token.get() != token.get();
  const ref kept = overtaken ? self.token : token;
  if (self.closed || overtaken) call_method(allocation.get(), "revoke", token.get());
  self.check_open();
  if (!overtaken) self.token = token;
  return kept;
}

ref attach_buffer(class_state /*owner_class*/, PyObject* token) {
  if (!PyUnicode_Check(token)) refuse_type("token", "the str that share() returned", token);
  return call(glue("attach").get(), token);
}

void add_sharing(PyObject* module) {
  static PyGetSetDef properties[] = {
      property<shared_object>(
          "descriptor", [](auto& self) { return self.memory->descriptor_number(); },
          "What another process needs to map it. It stays this object's."),
      property<shared_object>(
          "facts", [](auto& self) { return encoded_facts(self); },
          "What that process must be told of it."),
      {}};
  add_type<shared_object>(module, "devbuf._native.SharedMemory",
                          {"The memory of a shareable Buffer."}, {slot(Py_tp_getset, properties)});
  static PyMethodDef functions[] = {
      def<"unreceived($module, /)", unreceived,
          "A list with a Buffer over each allocation that this process has sent as a handle which\n"
          "nobody has received.\n\n"
          "Closing one revokes those handles, so that they no longer keep the memory.">(),
      def<"_buffer_over_all($module, /, obj)", buffer_over_all,
          "A new Buffer over all of a SharedMemory, and that Buffer's Allocation.">(),
      def<"_map_shared($module, /, file, facts)", map_shared,
          "A Buffer over all of the memory behind a descriptor, which stays the caller's.">(),
      def<"_arguments_to_send($module, /, obj)", arguments_to_send,
          "Those of _shared_buffer or _shared_array, or None for what is not shareable.">(),
      def<"_shared_buffer($module, /, obj, offset, nbytes, readonly, first)", shared_buffer,
          "The Buffer that was sent.">(),
      def<"_shared_array($module, /, obj, offset, dtype, shape, strides, readonly)", shared_array,
          "The Array that was sent.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python

// What Buffer and Array have in common: a description of memory, and what keeps it alive.
#pragma once

#include "core/memory/shared_memory.hpp"
#include "core/ops/held_memory.hpp"
#include "python/binding/binding.hpp"
#include "python/torch/tensors.hpp"

namespace devbuf::python {

inline unpinning unpinning_for(const held_memory& memory) noexcept {
  return memory.wants_prompt_release() ? unpinning::now : unpinning::later;
}

// Who must wait for the pending work before an export is used.
struct export_order {
  bool wanted = true;
  std::optional<stream_handle> consumer;  // if empty, the calling thread waits
};

// The base of Buffer and Array. Methods and as_memory() guard it.
struct memory_object : instance, held_memory {
  bool closed = false;
  // After close(), this keeps memory that __cuda_array_interface__ has exported.
  intrusive_ptr<memory_owner> lent;

  // The object that an Array describes, and how to ask for that object's stream. A Buffer has
  // neither.
  ref source;
  producer_query query;

  // Both are null unless the memory is shareable. `owner` keeps `shared` alive. `allocation` is the
  // devbuf._sharing.Allocation, which has the tokens and handles given to other processes.
  shared_memory* shared = nullptr;
  ref allocation;

  // Whether the object is *plain*: a use needs only `array` and `owner`. Other threads may then
  // read `array` without the GIL, since locate_gpu() will not change it.
  bool is_plain() const noexcept {
    return owner && !resizable && !unheld && array.kind != memory_kind::unknown_gpu &&
           query.by == producer_query::way::none;
  }

  void check_open() const {
    if (closed) [[unlikely]]
      fail(failure::value, "the Buffer is closed");
  }

  // What users are told of the memory, given what it has been found to be. Shared pinned memory
  // counts as pinned even before this process has had a reason to pin it.
  const char* kind_for_user(memory_kind found) const noexcept {
    return kind_name(shared && shared->kind() == memory_kind::pinned ? memory_kind::pinned : found);
  }

  // Refuses a file, with an error of that kind.
  void check_has_address(failure kind) const;

  // Returns `owner`, having checked that the object is open and its bytes have not moved. To be
  // quick, an Array of a bytes object takes its hold only here.
  const intrusive_ptr<memory_owner>& checked_owner();

  void hold(intrusive_ptr<held_export> exported) noexcept;
  void hold_memory_of(memory_object& other);

  // __cuda_array_interface__ gives only a pointer. This asks the driver, once, what memory that is.
  // It also checks that the object is open.
  void locate_gpu();

  // The stream that the producer has work pending on now, if any.
  std::optional<stream_handle> ask_producer(consumer user);

  struct exported {
    intrusive_ptr<memory_owner> owner;
    bool pending;  // the consumer's stream had to be made to wait
  };
  exported begin_export(const export_order& order);

  // Returns the address, having noted that another library may now use it.
  address give_pointer();

  unpinning when_to_unpin() const noexcept { return unpinning_for(*this); }
  int traverse(visitproc visit, void* arg) const;
};

struct buffer_object : memory_object {
  static constexpr cls type_id = cls::buffer;
  // Of shareable memory: whether this is the Buffer that was allocated or attached, rather than a
  // slice of it, and what share() last returned.
  bool first = false;
  ref token;
};

struct array_object : memory_object {
  static constexpr cls type_id = cls::array;
  bool cuda = false;
};

// Null unless the object is a Buffer or an Array.
[[gnu::always_inline]] inline guarded<memory_object> as_memory(state& module,
                                                               PyObject* object) noexcept {
  const PyTypeObject* const type = Py_TYPE(object);
  const bool ours = type == module.type(cls::buffer) || type == module.type(cls::array);
  return guarded(ours ? &as<memory_object>(object) : nullptr);
}

// __cuda_array_interface__ and __array_interface__, in interface_export.cpp.
PyGetSetDef cuda_interface_property() noexcept;
PyGetSetDef host_interface_property() noexcept;

// The buffer protocol, in buffer_export.cpp. describe_export() fills in what the flags ask for.
// `array` and `format` must outlive the export.
void describe_export(Py_buffer& out, int flags, const view& array, const char* format);
int get_buffer(PyObject* self, Py_buffer* out, int flags) noexcept;
void release_buffer(PyObject* self, Py_buffer* exported) noexcept;

// __array__, so that NumPy does not quietly wrap device memory as an array of one object.
PyMethodDef numpy_method() noexcept;

// Lets other GPUs reach device memory. Call it before another library can learn the address. The
// first call for a GPU calls the driver, and releases the GIL if this thread has it.
void open_to_peers(const view& array);

}  // namespace devbuf::python

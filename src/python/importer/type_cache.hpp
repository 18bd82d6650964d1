// Which protocols a type speaks, remembered so that a call need not ask for each in turn.
#pragma once

#include <array>
#include <cstdint>

#include "python/binding/state.hpp"
#include "python/protocols/type_hints.hpp"

namespace devbuf::python {

// A small two-way cache, in import_caches. It holds a reference to each type, so that a new
// type cannot get the address of a cached one.
class type_cache {
 public:
  [[gnu::always_inline]] type_hints hints_for(state& module, PyObject* object) {
    const std::size_t set = set_of(object);
    for (const entry* each : {&entries_[set], &entries_[set + 1]}) {
      if (each->type.get() == reinterpret_cast<PyObject*>(Py_TYPE(object))) return each->hints;
    }
    return refresh(module, object);
  }

  type_hints refresh(state& module, PyObject* object);
  int traverse(visitproc visit, void* arg) const;
  void clear() noexcept;

 private:
  struct entry {
    ref type;
    type_hints hints;
  };

  // Two entries to a set, so that a destination's and a source's types never evict each other.
  static std::size_t set_of(PyObject* object) noexcept {
    return (reinterpret_cast<std::uintptr_t>(Py_TYPE(object)) * 0x9E3779B97F4A7C15 >> 59) * 2;
  }

  std::array<entry, 64> entries_;
};

}  // namespace devbuf::python

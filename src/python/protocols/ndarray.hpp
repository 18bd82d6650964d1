// Reads a NumPy array's own fields, since its buffer export builds a format string each time.
#pragma once

#include <array>

#include "python/protocols/imported.hpp"

namespace devbuf::python {

// For objects whose type is exactly numpy.ndarray. Holding the array is as safe as holding its
// export, which is only a reference too. The first array of each dtype goes through a protocol,
// which teaches us the dtype and confirms the layout of NumPy's struct. See import_caches.
class ndarray_reader {
 public:
  // False for a dtype that has not been learnt.
  bool read(PyObject* object, imported& out) const;
  // Takes the dtype from what a protocol has said of the array, if the fields agree with that.
  void learn(PyObject* object, imported& out);

 private:
  struct known_dtype {
    ref descriptor;
    dtype type;
  };

  std::array<known_dtype, 16> known_;
  std::size_t learnt_ = 0;
};

}  // namespace devbuf::python

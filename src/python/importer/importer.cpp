#include "python/importer/importer.hpp"

#include "python/protocols/array_interface.hpp"
#include "python/protocols/buffer_protocol.hpp"
#include "python/protocols/dlpack_import.hpp"
#include "python/protocols/dtypes.hpp"

namespace devbuf::python {
namespace {

// Takes one object through the protocols until one describes it. It lives on the caller's stack.
class importer {
 public:
  importer(state& module, PyObject* object, const type_hints& hints, imported& out) noexcept
      : module_(module), object_(object), out_(out), hints_(hints) {}

  [[gnu::noinline]] void run() {
    out_.ran_its_code = true;
    if (!try_hinted()) try_the_rest();
    view& array = out_.array;
    if (hints_.ndarray) caches_of(module_).ndarrays.learn(object_, out_);
    if (hints_.signed_bytes && array.type.itemsize == 1) array.untyped = true;
    if (!array.readonly &&
        (array.type.kind == element::record || array.type.kind == element::opaque)) {
      array.hides_fields = hides_fields(module_, object_);
    }
  }

 private:
  // A protocol that names the producer's stream comes before one that does not.
  bool try_hinted() {
    return (hints_.exchange && attempt(&importer::by_exchange_api)) ||
           (hints_.cuda_interface && attempt(&importer::by_cuda_interface)) ||
           (hints_.buffer && attempt(&importer::by_buffer)) ||
           ((hints_.dlpack || unordered_) && attempt(&importer::by_dlpack)) ||
           (unordered_ && attempt(&importer::by_unordered_interface)) ||
           (hints_.array_interface && attempt(&importer::by_host_interface));
  }

  // The hinted protocols all declined. The hints may be stale if the class has changed, and the
  // instance may have attributes of its own, so try the others too.
  [[gnu::noinline]] void try_the_rest() {
    const type_hints tried = hints_;
    if (PyCapsule_CheckExact(object_)) return import_capsule(object_, out_);
    hints_.exchange = nullptr;
    hints_.cuda_interface = !tried.cuda_interface;
    hints_.buffer = !tried.buffer && PyObject_CheckBuffer(object_) != 0;
    hints_.dlpack = !tried.dlpack;
    hints_.array_interface = !tried.array_interface;
    if (try_hinted()) return;
    hints_ = caches_of(module_).types.refresh(module_, object_);
    if (hints_.exchange && hints_.exchange != tried.exchange && attempt(&importer::by_exchange_api))
      return;
    refuse();
  }

  [[noreturn]] void refuse() {
    if (unusable_) std::rethrow_exception(unusable_);
    if (first_refusal_) {
      first_refusal_.restore();
      throw python_error{};
    }
    fail(failure::type, type_name(object_),
         " is not an operand: it has none of the buffer protocol, "
         "__dlpack__, __cuda_array_interface__ and __array_interface__");
  }

  // False if the object declines, by lacking the protocol or by raising.
  [[gnu::always_inline]] bool attempt(bool (importer::* const protocol)()) {
    try {
      if ((this->*protocol)()) return true;
    } catch (const python_error&) {
      if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))
        throw;
      saved_exception refusal = saved_exception::fetch();
      if (!first_refusal_) first_refusal_ = std::move(refusal);
    } catch (const error& problem) {
      // A BufferError of ours says that this protocol offers something that we cannot use.
      if (problem.kind() != failure::buffer) throw;
      if (!first_refusal_ && !unusable_) unusable_ = std::current_exception();
    }
    out_.clear();
    return false;
  }

  bool by_exchange_api() {
    import_by_exchange_api(object_, hints_, out_);
    return true;
  }

  bool by_cuda_interface() {
    ref interface = optional_attribute(object_, module_[word::dunder_cuda_array_interface]);
    if (!interface) return false;
    if (!names_its_stream(module_, interface.get())) {
      unordered_ = std::move(interface);
      return false;
    }
    import_cuda_interface(module_, object_, interface, out_);
    return true;
  }

  bool by_unordered_interface() {
    import_cuda_interface(module_, object_, std::exchange(unordered_, {}), out_);
    return true;
  }

  bool by_buffer() {
    import_buffer(object_, hints_, out_);
    // NumPy's datetime scalars export themselves as eight plain bytes. Decline for those, so that
    // __array_interface__ gives their real type.
    return !hints_.array_interface || hints_.byte_container || out_.array.type != dtype{} ||
           out_.array.nbytes != 8 ||
           !optional_attribute(object_, module_[word::dunder_array_interface]);
  }

  bool by_dlpack() {
    if (!import_by_dlpack(module_, object_, hints_, out_)) return false;
    // A legacy capsule has no read-only flag.
    if (unordered_ && says_readonly(module_, unordered_.get())) out_.array.readonly = true;
    return true;
  }

  bool by_host_interface() {
    const ref interface = optional_attribute(object_, module_[word::dunder_array_interface]);
    if (interface) import_host_interface(module_, object_, interface, out_);
    return static_cast<bool>(interface);
  }

  state& module_;
  PyObject* object_;
  imported& out_;
  type_hints hints_;
  ref unordered_;  // a CUDA interface that does not name its stream, kept as a last resort
  saved_exception first_refusal_;
  std::exception_ptr unusable_;  // our own refusal, if that came first
};

}  // namespace

void import_foreign(state& module, PyObject* object, imported& out) {
  if (PyBytes_CheckExact(object)) {
    describe_bytes(object, out.array);
    out.owner = held_export::make(object);
    return;
  }
  const type_hints hints = caches_of(module).types.hints_for(module, object);
  if (hints.ndarray && caches_of(module).ndarrays.read(object, out)) return;
  if (hints.torch) return import_tensor(module, caches_of(module).storages, object, hints, out);
  importer(module, object, hints, out).run();
}

}  // namespace devbuf::python

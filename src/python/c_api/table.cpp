#include "python/c_api/table.hpp"

#include "python/binding/state.hpp"

namespace devbuf::python {

void add_c_api(PyObject* module, c_api::table& api) {
  api = {{DEVBUF_ABI_MAJOR, sizeof(devbuf_api), DEVBUF_VERSION}, &state_of(module)};
  c_api::add_objects(api);
  c_api::add_memory(api);
  c_api::add_streams(api);
  c_api::add_operations(api);
  c_api::add_files(api);
  c_api::add_batches(api);
  const ref capsule =
      steal(PyCapsule_New(static_cast<devbuf_api*>(&api), "devbuf._native._C_API", nullptr));
  check(PyObject_SetAttrString(module, "_C_API", capsule.get()));
}

}  // namespace devbuf::python

#include "python/binding/binding.hpp"

#include <vector>

namespace devbuf::python {
namespace {

std::string with_signature_twice(std::string_view doc) {
  constexpr std::string_view marker = "\n--\n\n";
  const std::size_t end = doc.find(marker);
  return concat(doc.substr(0, end == std::string_view::npos ? 0 : end + marker.size()), doc);
}

PyObject* refuse_construction(PyObject* type, PyObject* /*args*/, PyObject* /*keywords*/) noexcept {
  return PyErr_Format(PyExc_TypeError, "%R cannot be made directly", type);
}

}  // namespace

void add_type(PyObject* module, const type_description& type,
              std::initializer_list<PyType_Slot> slots) {
  static PyMemberDef members[] = {
      {"__weaklistoffset__", T_PYSSIZET, offsetof(instance, weak_references), READONLY, nullptr},
      {}};
  std::vector<PyType_Slot> all = slots;
  // Python 3.9 strips the signature from a class's doc and leaves inspect none to find, so there it
  // is given twice.
  const bool strips = std::string_view(Py_GetVersion()).starts_with("3.9.");
  const std::string doc = strips ? with_signature_twice(type.make.doc) : type.make.doc;
  all.push_back(slot(Py_tp_doc, doc.c_str()));
  all.push_back(slot(Py_tp_new, type.make.function ? type.make.function : refuse_construction));
  all.push_back(slot(Py_tp_dealloc, type.deallocate));
  all.push_back(slot(Py_tp_members, members));
  if (type.traverse) all.push_back(slot(Py_tp_traverse, type.traverse));
  all.push_back({});
  const auto flags =
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | (type.traverse ? Py_TPFLAGS_HAVE_GC : 0);
  PyType_Spec spec{type.name, static_cast<int>(type.size), 0, static_cast<unsigned>(flags),
                   all.data()};
  ref made = steal(PyType_FromModuleAndSpec(module, &spec, nullptr));
  stop_counting_references(made.get());
  check(PyObject_SetAttrString(module, type.name + std::string_view(type.name).rfind('.') + 1,
                               made.get()));
  state_of(module)[type.id] = std::move(made);
}

}  // namespace devbuf::python

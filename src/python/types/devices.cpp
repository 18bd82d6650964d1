#include "python/types/devices.hpp"

#include <devbuf/devbuf.h>

#include <charconv>
#include <climits>
#include <cstdlib>

#include "core/base/pages.hpp"
#include "core/base/workers.hpp"
#include "core/stream/busy_streams.hpp"

namespace devbuf::python {
namespace {

// A Device never changes once it is made.
struct device_object : instance {
  static constexpr cls type_id = cls::device;
  int ordinal = cpu_ordinal;
};

template <class Work>
auto with_device(const device_object& self, Work work) {
  return without_gil([&](cancel_token&) { return work(device_at(self.ordinal)); });
}

ref new_device(state& module, PyObject* spec) {
  if (spec == Py_None) refuse_type("spec", "a str, an ordinal or a Device", spec);
  const device_choice choice(module, spec);
  return make_device(module, without_gil([&](cancel_token&) { return choice.resolve().ordinal; }));
}

ref memory_info(device_object& self) {
  const memory_totals totals = with_device(self, [](device& it) { return it.memory_info(); });
  return tuple_of(totals.free, totals.total);
}

void trim(device_object& self) {
  with_device(self, [](device& it) { it.trim(); });
  // A long batch holds an export for each piece, and the C heap keeps their memory afterwards.
  run_python_releases();
  without_gil([](cancel_token&) { pages.trim_heap(); });
}

device_usage usage_of(device& where) {
  busy_streams::collect();
  deferred::driver.run();  // finds exported memory to be idle
  return where.stats();
}

ref stats(device_object& self) {
  const device_usage found = with_device(self, usage_of);
  ref result = steal(PyDict_New());
  const auto add = [&](const char* name, const usage& each) {
    const ref row = steal(PyDict_New());
    set_item(row, "in_use", each.in_use);
    set_item(row, "cached", each.cached);
    set_item(row, "peak", each.peak);
    set_item(result, name, row);
  };
  for (std::size_t i = allocated_kinds; i-- > 0;) {
    add(kind_name(static_cast<memory_kind>(i)), found.by_kind[i]);
  }
  add("staging", found.staging);
  add("scratch", found.scratch);
  return result;
}

ref report(device_object& self) {
  const auto [facts, found, threads] = with_device(
      self, [](device& it) { return std::tuple{it.report(), it.stats(), workers::threads()}; });
  std::size_t cached = 0;
  for (const usage& each : found.by_kind) cached += each.cached;
  ref result = steal(PyDict_New());
  set_item(result, "driver_version", facts.driver_version);
  set_item(result, "kernels", facts.kernels);
  set_item(result, "staging_bytes", found.staging.in_use + found.staging.cached);
  set_item(result, "scratch_bytes", found.scratch.in_use + found.scratch.cached);
  set_item(result, "cached_bytes", cached);
  set_item(result, "threads", threads);
  return result;
}

ref reduce_device(device_object& self) {
  return tuple_of((*self.module)[cls::device], tuple_of(device_label(self.ordinal)));
}

std::string str(device_object& self) { return device_label(self.ordinal); }
std::string device_repr(device_object& self) { return concat("devbuf.Device('", str(self), "')"); }

Py_hash_t hash(PyObject* self) noexcept { return as<device_object>(self).ordinal - cpu_ordinal; }

PyObject* compare_devices(PyObject* self, PyObject* other, int operation) noexcept {
  if (Py_TYPE(self) != Py_TYPE(other)) return singleton(Py_NotImplemented).release();
  const int a = as<device_object>(self).ordinal;
  const int b = as<device_object>(other).ordinal;
  const std::array results{a < b, a <= b, a == b, a != b, a > b, a >= b};  // Py_LT to Py_GE
  return to_python(results[static_cast<std::size_t>(operation)]).release();
}

ref devices(state& module) {
  const int count = without_gil([](cancel_token&) {
    gpu_platform* const gpus = back_ends.gpus_if_present();
    return gpus ? gpus->count() : 0;
  });
  ref all = steal(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SetItem(all.get(), i, make_device(module, i).release());
  return all;
}

ref default_device(state& module) {
  const device_choice choice(module, Py_None);
  return make_device(module, without_gil([&](cancel_token&) { return choice.resolve().ordinal; }));
}

constexpr const char* spellings = "; use 'cpu', 'cuda' or 'cuda:N'";

}  // namespace

device_choice::device_choice(state& module, PyObject* spec) : given_(spec != Py_None) {
  if (!given_) {
    read_environment();
  } else if (const auto* const known = as_if<device_object>(module, spec)) {
    wish_ = known->ordinal == cpu_ordinal ? wish::cpu : wish::numbered_gpu;
    ordinal_ = known->ordinal;
  } else {
    // A torch.device has `type` and `index`, and prints as a name such as "cuda:1".
    const bool printable = PyUnicode_Check(spec) || (PyIndex_Check(spec) && !PyBool_Check(spec)) ||
                           (optional_attribute(spec, "type") && optional_attribute(spec, "index"));
    if (!printable) refuse_type("a device", "a str, an ordinal or a Device", spec);
    const std::string text =
        PyIndex_Check(spec) ? concat(to_ssize(spec, "a device", failure::value)) : str_of(spec);
    if (!parse(text)) fail(failure::value, "unknown device '", text, "'", spellings);
  }
}

device_choice::device_choice(int number) : given_(number != DEVBUF_DEFAULT_DEVICE) {
  if (!given_) {
    read_environment();
  } else {
    if (number < cpu_ordinal) fail(failure::value, "unknown device ", number);
    wish_ = number == cpu_ordinal ? wish::cpu : wish::numbered_gpu;
    ordinal_ = number;
  }
}

void device_choice::read_environment() {
  const char* const setting = std::getenv("DEVBUF_DEVICE");
  if (setting && *setting != '\0' && !parse(setting)) {
    fail(failure::value, "DEVBUF_DEVICE is '", setting, "', which is no device", spellings);
  }
}

bool device_choice::parse(std::string_view text) noexcept {
  if (text == "cpu" || text == "cuda") {
    wish_ = text == "cpu" ? wish::cpu : wish::current_gpu;
    return true;
  }
  if (text.starts_with("cuda:")) text.remove_prefix(5);
  wish_ = wish::numbered_gpu;
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), ordinal_);
  return problem == std::errc() && end == text.end() && ordinal_ >= 0;
}

device& device_choice::resolve() const {
  switch (wish_) {
    case wish::cpu: return back_ends.cpu();
    case wish::current_gpu: return back_ends.gpus().current();
    case wish::numbered_gpu: return back_ends.gpus().at(ordinal_);
    case wish::whatever_there_is: break;
  }
  gpu_platform* const gpus = back_ends.gpus_if_present();
  return gpus ? gpus->current() : back_ends.cpu();
}

device& device_choice::resolve_for(memory_kind kind) const {
  if (kind != memory_kind::pageable) return resolve();
  if (given_) resolve();
  return back_ends.cpu();
}

ref make_device(state& module, int ordinal) {
  fresh<device_object> made(module);
  made->ordinal = ordinal;
  return made;
}

void add_devices(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"Device.memory_info($self, /)", memory_info,
          "The device's (free, total) memory in bytes.">(),
      def<"Device.stats($self, /)", stats,
          "The bytes that devbuf has 'in_use' and 'cached', and the 'peak' of those in use.\n\n"
          "There is such a dict for each kind of memory, for 'staging' and for 'scratch'.">(),
      def<"Device.trim($self, /)", trim,
          "Gives cached and idle staging memory back to the system.\n\n"
          "This can wait for all work on the device.">(),
      def<"Device._report($self, /)", report, "Facts for `python -m devbuf`.">(),
      def<"Device.__reduce__($self, /)", reduce_device, "Pickles the device by name.">(),
      {}};
  static PyGetSetDef properties[] = {
      property<device_object>(
          "name",
          [](auto& self) { return with_device(self, [](device& it) { return it.name(); }); },
          "The model of the GPU or CPU."),
      property<device_object>(
          "is_cuda", [](auto& self) { return self.ordinal != cpu_ordinal; },
          "Whether it is a GPU."),
      {}};
  add_type<device_object>(
      module, "devbuf.Device",
      init<"Device(spec)", new_device,
           "The CPU or a GPU: 'cpu', 'cuda', 'cuda:1', an ordinal or a Device.">(),
      {slot(Py_tp_str, slot_call<"Device", str>),
       slot(Py_tp_repr, slot_call<"Device", device_repr>), slot(Py_tp_hash, hash),
       slot(Py_tp_richcompare, compare_devices), slot(Py_tp_methods, methods),
       slot(Py_tp_getset, properties)});

  static PyMethodDef functions[] = {
      def<"devices($module, /)", devices, "The GPUs, or () where there is no driver or no GPU.">(),
      def<"default_device($module, /)", default_device,
          "DEVBUF_DEVICE if set, else this thread's current GPU, else cuda:0, else cpu.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python

#include "core/ops/batches.hpp"
#include "core/ops/prepared_batch.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/item_list.hpp"
#include "python/ops/operand.hpp"
#include "python/types/arrays.hpp"

namespace devbuf::python {
namespace {

// A run takes its own references to the members, since another thread may close the Batch.
struct batch_object : instance {
  static constexpr cls type_id = cls::batch;
  intrusive_ptr<prepared_batch> prepared;  // null once it is closed
  // A list of Arrays over the operands that each run must check, or ask for their producers.
  ref watched;
  Py_ssize_t sources = 0;  // how many of those are sources, which come first

  prepared_batch& open() const {
    if (!prepared) fail(failure::value, "the Batch is closed");
    return *prepared;
  }
};

// The `Reader` that core/ops/batches.hpp takes, for a Batch. It holds operands, and orders no work.
class holding_reader {
 public:
  explicit holding_reader(state& module) : module_(module) {}

  // The result lives as long as this reader. The caller guards the object while it uses that.
  memory_object& hold(role side, PyObject* object) {
    if (const auto ours = as_memory(module_, object); ours && ours->is_plain()) {
      held_.push_back(ref::borrow(object));
      return *ours;
    }
    // Make a new Array even over a Buffer, so that closing the Buffer does not affect the Batch.
    auto* const ours =
        &as<array_object>(held_.emplace_back(make_array(module_, object, true)).get());
    ours->locate_gpu();
    ours->checked_owner();
    if (!ours->is_plain())
      check(PyList_Append((side == role::source ? sources : destinations).get(), ours->object()));
    return *ours;
  }

  void check_unchanged(const request& work) const { check_unmoved(work); }

  // The operands for which is_plain() is false, and which each run must check.
  const ref sources = steal(PyList_New(0));
  const ref destinations = steal(PyList_New(0));

 private:
  state& module_;
  std::vector<ref> held_;
};

// The `List` that core/ops/batches.hpp takes, for a holding_reader.
struct held_list {
  const item_list& items;

  std::size_t size() const noexcept { return items.size(); }
  void check_unchanged(const holding_reader& /*reader*/) const { items.compare_with_iterable(); }

  const view& add_to(request& work, holding_reader& reader, role side, std::size_t i) const {
    try {
      check(park_on_exit(PyErr_CheckSignals));
      const object_guard guard(items[i]);
      const memory_object& held = reader.hold(side, items[i]);
      if (side == role::destination) check_destination(held.array);
      work.add(side, held.array, held.owner_for_work());
      return held.array;
    } catch (...) {
      rethrow_at(items.name(), i);
    }
  }
};

void add_fill(state& module, prepared_batch& batch, holding_reader& reader, PyObject* pair) {
  const bool is_sequence = PyTuple_Check(pair) || PyList_Check(pair);
  const ref both = is_sequence ? steal_from([&] { return PySequence_Tuple(pair); }) : ref();
  if (!both || Py_SIZE(both.get()) != 2) refuse_type("it", "a (dst, value) pair", pair);
  const object_guard guard(PyTuple_GetItem(both.get(), 0));
  const memory_object& dst = reader.hold(role::destination, PyTuple_GetItem(both.get(), 0));
  check_destination(dst.array);
  pattern value;
  read_fill_value(module, PyTuple_GetItem(both.get(), 1), dst.array, value);
  dst.check_open();  // reading the value can run code that closes it
  batch.add_fill(dst.array, dst.owner_for_work(), value);
}

void add_fills(state& module, prepared_batch& batch, holding_reader& reader, PyObject* fills) {
  if (!is_iterable(fills)) refuse_type("fills", "an iterable of (dst, value) pairs", fills);
  std::size_t count = 0;
  try {
    for_each_item(fills, [&](const ref& pair) {
      add_fill(module, batch, reader, pair.get());
      ++count;
    });
  } catch (...) {
    rethrow_at("fills", count);
  }
}

ref new_batch(state& module, PyObject* dst_objects, PyObject* src_objects, PyObject* fills,
              PyObject* cast) {
  const bool casting = cast != Py_None && is_true(cast);
  const ref nothing = steal(PyTuple_New(0));
  const item_list dsts(module, dst_objects != Py_None ? dst_objects : nothing.get(), "dsts");
  const item_list srcs(module, src_objects != Py_None ? src_objects : nothing.get(), "srcs");
  request copies(prepared_batch::name, request::form::pairs);
  holding_reader reader(module);
  add_batch(copies, reader, held_list{dsts}, held_list{srcs}, casting);
  fresh<batch_object> made(module);
  made->prepared = intrusive_ptr<prepared_batch>::make(std::move(copies));
  if (fills != Py_None) add_fills(module, *made->prepared, reader, fills);
  made->watched = steal(PySequence_Concat(reader.sources.get(), reader.destinations.get()));
  made->sources = Py_SIZE(reader.sources.get());
  without_gil([&](cancel_token& stop) { made->prepared->prepare(stop); });
  return made;
}

void run_batch(batch_object& self, PyObject* stream_argument) {
  const observed_call observed(prepared_batch::name);
  const stream_choice choice = read_stream(*self.module, stream_argument);
  const auto prepared = intrusive_ptr<prepared_batch>::retain(&self.open());
  const ref watched = self.watched;
  operand_reader reader(*self.module, choice);
  small_vector<batch_producer, 2> producers;
  for (Py_ssize_t i = 0; i < Py_SIZE(watched.get()); ++i) {
    auto& held = as<array_object>(PyList_GetItem(watched.get(), i));
    const std::optional<stream_handle> handle =
        reader.begin_use(i < self.sources ? role::source : role::destination, held);
    if (!handle || held.array.nbytes == 0) continue;
    const batch_producer found{*handle, held.array.ordinal};
    if (std::ranges::find(producers, found) == producers.end()) producers.push_back(found);
  }
  reader.run([&](cancel_token& stop) { prepared->run(choice, producers, stop); });
}

void close_batch(batch_object& self) {
  const ref watched = std::move(self.watched);
  self.prepared = {};
}

ref enter_batch(batch_object& self) {
  self.open();
  return self.self();
}

void leave_batch(batch_object& self, PyObject* /*type*/, PyObject* /*value*/,
                 PyObject* /*traceback*/) {
  close_batch(self);
}

std::size_t batch_length(batch_object& self) { return self.open().size(); }

std::string batch_repr(batch_object& self) {
  if (!self.prepared) return "<devbuf.Batch, closed>";
  return concat("<devbuf.Batch of ", self.prepared->size(), " pieces, ", self.prepared->nbytes(),
                " bytes>");
}

}  // namespace

void add_batch_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"Batch.run($self, /, *, stream=None)", run_batch,
          "Does the copies and fills, in no particular order, on the sources' present contents.">(),
      def<"Batch.close($self, /)", close_batch,
          "Lets go of the operands. Runs that are queued go on.">(),
      def<"Batch.__enter__($self, /)", enter_batch, "Returns the Batch.">(),
      def<"Batch.__exit__($self, type, value, traceback, /)", leave_batch, "Closes the Batch.">(),
      {}};
  static PyGetSetDef properties[] = {property<batch_object>(
                                         "nbytes", [](auto& self) { return self.open().nbytes(); },
                                         "The bytes that a run writes."),
                                     {}};
  add_type<batch_object>(
      module, "devbuf.Batch",
      init<"Batch(dsts=(), srcs=(), *, fills=(), cast=False)", new_batch,
           "copy_batch(dsts, srcs), and a fill for each (dst, value), checked and planned once.\n\n"
           "It holds its operands until it is closed.">(),
      {slot(Py_tp_repr, slot_call<"Batch", batch_repr>),
       slot(Py_mp_length, slot_length<batch_length>), slot(Py_tp_methods, methods),
       slot(Py_tp_getset, properties)});
}

}  // namespace devbuf::python

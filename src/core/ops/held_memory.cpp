#include "core/ops/held_memory.hpp"

#include "core/stream/pending_search.hpp"

namespace devbuf {
namespace {

void wait_for_work_on(extent bytes, cancel_token& stop) {
  for (const dependency& earlier : work_touching({&bytes, 1}, stop))
    wait_to_use({&bytes, 1}, earlier, stop);
  failed_work::raise_for_file(bytes);
}

}  // namespace

void flush(const held_memory& memory, cancel_token& stop) {
  open_file* const file = memory.file();
  if (!file) return;
  wait_for_work_on(file->addresses(), stop);
  file->sync();
}

void finish_writes(const held_memory& memory, cancel_token& stop) {
  open_file* const file = memory.file();
  if (!file || memory.array.readonly) return;
  wait_for_work_on(memory.array.span(), stop);
  file->check_written();
}

}  // namespace devbuf

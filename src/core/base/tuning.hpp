// Every threshold that picks a route or sizes a transfer, and the bounds on pinned and cached
// memory. Only the fixed geometry of a kernel stays with that kernel. docs/benchmarks.md says how
// to measure the thresholds again.
#pragma once

#include <cstddef>
#include <string_view>

namespace devbuf {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

// What each GPU may keep. docs/promises.md states these to users.
namespace bounds {
inline constexpr std::size_t device_cache = 1024 * mib;
inline constexpr std::size_t pinned_cache = 256 * mib;
inline constexpr std::size_t managed_cache = 256 * mib;
// The two arenas: the size of each, and of the slabs in which it is pinned.
inline constexpr std::size_t staging = 112 * mib;
inline constexpr std::size_t staging_slab = 4 * mib;
inline constexpr std::size_t tables = 16 * mib;
inline constexpr std::size_t table_slab = 256 * kib;
// GPU memory for the two-hop routes: all of it, and each slot.
inline constexpr std::size_t scratch = 256 * mib;
inline constexpr std::size_t scratch_slot = 32 * mib;
// The threads that all file transfers share.
inline constexpr std::size_t file_threads = 256;
// The stack that a thread needs for a permuted host copy.
inline constexpr std::size_t host_box = 32 * kib;
}  // namespace bounds

// Each comment describes the entries below it.
#define DEVBUF_THRESHOLDS(X)                                                                       \
  /* A pageable source up to this size goes straight to the driver, which is as fast as staging.   \
   */                                                                                              \
  X(direct_upload_max, 32 * kib)                                                                   \
  /* Pieces of this size go to the copy engine, which uses no SM: over the bus, and on the GPU. */ \
  X(bus_direct_min, 4 * mib)                                                                       \
  X(local_direct_min, 8 * mib)                                                                     \
  /* This many pieces are worth a kernel. A launch costs a little more than two copies over the */ \
  /* bus, and about as much as one copy within the GPU. */                                         \
  X(bus_kernel_pieces, 3)                                                                          \
  X(local_kernel_pieces, 2)                                                                        \
  /* Rows of this length move at the bus's full rate in one 2D copy. */                            \
  X(pitched_row_min, 16 * kib)                                                                     \
  /* A peer copy costs microseconds a run, so shorter runs go between GPUs via pinned memory. */   \
  X(peer_run_min, 64 * kib)                                                                        \
  /* Blocks of 1024 threads on a copy over the bus. Two fill it; four allow for misalignment. */   \
  X(bus_blocks, 4)                                                                                 \
  /* Threads in a block that writes to the host. More gain little, and their stores back up */     \
  /* inside the GPU: a matmul beside them then takes 40% longer instead of 10%. */                 \
  X(to_host_threads, 512)                                                                          \
  /* That limit applies only to pieces of this size, since it slows those of 1 KiB by 10%, and */  \
  /* only to launches of this size, since a shorter one is over within 0.2 ms anyway. */           \
  X(to_host_piece_min, 4 * kib)                                                                    \
  X(to_host_bytes_min, 8 * mib)                                                                    \
  /* The most that one warp moves before it takes the next tile. */                                \
  X(bus_tile, 16 * kib)                                                                            \
  X(local_tile, 32 * kib)                                                                          \
  /* The same for a conversion that needs no table, counting the wider type. */                    \
  X(convert_tile, 2 * kib)                                                                         \
  /* With this many blocks, the fill kernel is as fast as the driver's memset. */                  \
  X(fill_blocks_per_sm, 64)                                                                        \
  /* A copy whose runs are at most this long goes in tiles on the GPU, and boxes on the host. */   \
  X(permuted_run_max, 64)                                                                          \
  /* The tiled kernel needs a copy, and a tile of it, of these sizes to beat the strided one. */   \
  X(tiled_min, 4 * kib)                                                                            \
  X(tiled_tile_min, 128)                                                                           \
  /* The most source bytes in one of its tiles, and in a row of one. The rest of a tile goes */    \
  /* to lengthen the destination's rows, since it is writing half a line that is slow. */          \
  X(tiled_tile, 32 * kib)                                                                          \
  X(tiled_row, 128)                                                                                \
  /* From these sizes a piece that is rearranged or converted on the GPU takes two hops. */        \
  X(staged_two_hops_min, 32 * kib)                                                                 \
  X(pinned_two_hops_min, 1 * mib)                                                                  \
  X(blocks_two_hops_min, 16 * mib)                                                                 \
  /* With longer runs than this on the GPU's side, a kernel fills the bus in one hop. */           \
  X(two_hops_run_max, 2 * kib)                                                                     \
  /* A list of host runs of this length keeps the copy engine near the bus's full rate. */         \
  X(engine_run_min, 256 * kib)                                                                     \
  /* Two hops move this much at a time, in boxes that have runs of this length on the GPU. */      \
  X(scratch_round, bounds::scratch_slot)                                                           \
  X(scratch_box_run, 256)                                                                          \
  /* A permuted host copy of this size goes in boxes of that size, with runs of the third. */      \
  X(host_boxes_min, 512)                                                                           \
  X(host_box, bounds::host_box)                                                                    \
  X(host_box_run, 256)                                                                             \
  /* Host conversions and shuffles use AVX2 where there is any, unless this is 0. */               \
  X(wide_vectors, 1)                                                                               \
  /* A checksum on the host uses vectors of at most this many bytes. With 0 it uses a table. */    \
  X(crc_vector_max, 32)                                                                            \
  /* The CRC kernel's tiles are sized so that each SM gets about this many. With more the SMs */   \
  /* finish closer together, but each costs a trip over the bus and a step on the host. */         \
  X(crc_tiles_per_sm, 16)                                                                          \
  /* The least and the most bytes in such a tile. Both are powers of two. */                       \
  X(crc_tile_min, 32 * kib)                                                                        \
  X(crc_tile_max, 1 * mib)                                                                         \
  /* The checksum of a file or of strided memory is taken of a copy, this much at a time. */       \
  X(crc_copy_max, 64 * mib)                                                                        \
  /* A staged transfer is cut into about chunks_wanted chunks. Shorter ones than chunk_min lose */ \
  /* more to driver calls than they gain in overlap, and a chunk must fit in one slab. */          \
  X(chunks_wanted, 8)                                                                              \
  X(chunk_min, 256 * kib)                                                                          \
  X(chunk_max, bounds::staging_slab)                                                               \
  /* A transfer's ring is a stream's whole quota of the arena: 10 to 35% faster than 16 MiB. */    \
  X(ring_bytes, bounds::staging / 4)                                                               \
  /* copy_batch stages uploads of this size first. Mixed with short ones, they are 12% slower. */  \
  X(staged_first_min, 2 * mib)                                                                     \
  /* A transfer writes up to this many files side by side, a stripe of each in turn. */            \
  X(files_at_once, 8)                                                                              \
  X(file_stripe, 1 * mib)                                                                          \
  /* One read takes in gaps up to this size. Even in the cache, a gap of 7 KiB costs less than */  \
  /* another call. */                                                                              \
  X(file_gap_max, 16 * kib)                                                                        \
  /* A cached chunk is read in one part for each thread, within these sizes. On 4 cores the */     \
  /* longer reads gain 10%, and on 16 they would leave threads idle. */                            \
  X(cached_segment, 256 * kib)                                                                     \
  X(cached_segment_max, 1 * mib)                                                                   \
  /* This many threads read the page cache at the bus's rate. The caller then gains 3% by only */  \
  /* feeding the GPU. */                                                                           \
  X(readers_for_bus, 15)                                                                           \
  /* The most in one read that goes to the disk. */                                                \
  X(cold_segment, 1 * mib)                                                                         \
  /* The most in one direct write. At 1 MiB, a virtual disk is 7% slower. */                       \
  X(direct_write_max, 4 * mib)                                                                     \
  /* How many reads or writes a transfer keeps in flight on the disk. */                           \
  X(disk_threads, 32)                                                                              \
  /* Smaller transfers, and smaller writes within one, go through the page cache by default. */    \
  X(direct_io_min, 1 * mib)                                                                        \
  X(direct_write_min, 64 * kib)                                                                    \
  /* Host memory in runs of this length is read into or written from where it lies. */             \
  X(in_place_min, 32 * kib)                                                                        \
  /* A file is filled from a block of this size that repeats the pattern. */                       \
  X(file_fill_block, 256 * kib)                                                                    \
  /* A host copy is cut into about grains_wanted grains, each of which one thread copies. */       \
  X(grains_wanted, 32)                                                                             \
  X(grain_min, 16 * kib)                                                                           \
  X(grain_max, 256 * kib)                                                                          \
  /* Below this size, waking a worker costs as much as it saves. */                                \
  X(threaded_min, 128 * kib)                                                                       \
  /* After a pause that takes a copy this many times as large: at 1 MiB, waking loses 50%. */      \
  X(waking_factor, 16)                                                                             \
  /* Uploads between these sizes fill the ring with streaming stores, which gain 25 to 90%. */     \
  /* At 1 GiB memory bandwidth is the limit, and they lose 20%. */                                 \
  X(streaming_up_min, 128 * kib)                                                                   \
  X(streaming_up_max, 128 * mib)                                                                   \
  /* Downloads and host copies gain 10% from them once the destination outgrows the cache. */      \
  X(streaming_down_min, 32 * mib)                                                                  \
  X(streaming_host_min, 16 * mib)                                                                  \
  /* An untouched destination of this size is faulted in before the copy. That gains 60 to 100% */ \
  /* on huge pages and 25% on small ones; at 16 MiB, small ones lose a fifth on some hosts. */     \
  X(fault_in_min, 32 * mib)                                                                        \
  /* It is done this much at a time, so that a file's pages are not written back while empty. */   \
  X(fault_in_window, 256 * mib)                                                                    \
  /* Only runs of this length are faulted in: one system call then saves sixteen faults. */        \
  X(fault_in_run_min, 64 * kib)                                                                    \
  /* From this size malloc maps new memory, so tobytes() asks for huge pages. */                   \
  X(huge_bytes_min, 32 * mib)                                                                      \
  /* From this size pinned memory is faulted in on threads, this much at a time, and registered.   \
   */                                                                                              \
  X(registered_min, 16 * mib)                                                                      \
  X(registered_grain, 8 * mib)                                                                     \
  /* A host copy that overlaps itself goes in slices of this size, so that Ctrl-C is heard. */     \
  X(move_slice, 4 * mib)                                                                           \
  /* How far ahead to prefetch, since the hardware prefetcher stops at the end of each page. */    \
  X(lookahead, 2 * kib)                                                                            \
  /* A host copy up to this size takes about a microsecond, and is done with the GIL held. */      \
  X(gil_bytes_max, 32 * kib)                                                                       \
  /* A bytes object up to this size is read during the call, so it needs no hold. */               \
  X(borrowed_bytes_max, 64 * kib)                                                                  \
  /* gather joins bytes objects itself, with the GIL held, if their mean size is at most what */   \
  /* planning a piece costs, there are enough to pay for the extra copy, and they fit the cache.   \
   */                                                                                              \
  X(joined_piece_max, 1 * kib)                                                                     \
  X(joined_pieces_min, 16)                                                                         \
  X(joined_bytes_max, 512 * kib)                                                                   \
  /* An aio transfer runs on the event loop only if it takes tens of microseconds: it packs at */  \
  /* most this many bytes and, without kernels, makes at most this many driver calls. */           \
  X(loop_bytes_max, 256 * kib)                                                                     \
  X(loop_driver_calls_max, 8)                                                                      \
  /* With this many callbacks pending on a stream, the next aio transfers become jobs. The */      \
  /* driver would block the caller at 56. */                                                       \
  X(loop_backlog_max, 8)                                                                           \
  /* A Batch does a fill of up to this size as a copy, which can share a launch. */                \
  X(fill_as_copy_max, 256 * kib)                                                                   \
  /* Up to this many bytes, its copies within the GPU share the launch of those over the bus. */   \
  X(joined_launch_max, 512 * kib)                                                                  \
  /* A call with this many operands gives them to the stream as one hold. */                       \
  X(batch_hold_min, 128)                                                                           \
  /* A stream checks its fences after this many holds. That spreads the cost of the queries, and   \
   */                                                                                              \
  /* bounds the holds of a stream that nobody waits for. */                                        \
  X(holds_per_collection, 512)                                                                     \
  /* A search of pending work that scans this many ranges has them indexed for the next one. */    \
  X(scanned_ranges_max, 64)                                                                        \
  /* A long call takes the GIL back this often, to run Python's signal handlers. */                \
  X(signal_interval_us, 50000)

struct thresholds {
#define DEVBUF_FIELD(name, value) std::size_t name = value;
  DEVBUF_THRESHOLDS(DEVBUF_FIELD)
#undef DEVBUF_FIELD
};

// Constant in normal use. The sweeps that measure a threshold, and the tests that force each route
// in turn, change it between calls.
inline constinit thresholds tuning;

// Null for an unknown name.
inline std::size_t* find_threshold(std::string_view wanted) noexcept {
#define DEVBUF_MATCH(name, value) \
  if (wanted == #name) return &tuning.name;
  DEVBUF_THRESHOLDS(DEVBUF_MATCH)
#undef DEVBUF_MATCH
  return nullptr;
}

}  // namespace devbuf

// Every threshold that picks a route or sizes a transfer, and the bounds on pinned and cached
// memory. Only the fixed geometry of a kernel stays with that kernel. docs/dev/thresholds.md says
// how to measure the thresholds again.
#pragma once

#include <cstddef>
#include <string_view>

namespace devbuf {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

// How much freed memory each GPU may cache. docs/reference/limits.md states these bounds to users.
namespace bounds {
inline constexpr std::size_t device_cache = 1024 * mib;
inline constexpr std::size_t pinned_cache = 256 * mib;
inline constexpr std::size_t managed_cache = 256 * mib;
// The sizes of the staging arena and the kernels' table arena, and of the slabs that each pins.
inline constexpr std::size_t staging = 112 * mib;
inline constexpr std::size_t staging_slab = 4 * mib;
inline constexpr std::size_t tables = 16 * mib;
inline constexpr std::size_t table_slab = 256 * kib;
// GPU memory for the two-hop routes: all of it, and each slot.
inline constexpr std::size_t scratch = 256 * mib;
inline constexpr std::size_t scratch_slot = 32 * mib;
// The most file threads, which all file transfers share.
inline constexpr std::size_t file_threads = 256;
// The stack that a thread needs for a permuted host copy.
inline constexpr std::size_t host_box = 32 * kib;
}  // namespace bounds

#define DEVBUF_THRESHOLDS(X)                                                                       \
  /* A pageable source up to this size goes straight to the driver: as fast as staging. */         \
  X(direct_upload_max, 32 * kib)                                                                   \
  /* A piece of this size crosses the bus by the copy engine, which uses no SM. */                 \
  X(bus_direct_min, 4 * mib)                                                                       \
  /* A piece of this size within a GPU goes by the copy engine, which uses no SM. */               \
  X(local_direct_min, 8 * mib)                                                                     \
  /* This many pieces over the bus are worth a kernel, whose launch costs just over two copies. */ \
  X(bus_kernel_pieces, 3)                                                                          \
  /* This many pieces within a GPU are worth a kernel, whose launch costs about one copy. */       \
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
  /* to_host_threads applies only to pieces of this size, since it slows those of 1 KiB by 10%. */ \
  X(to_host_piece_min, 4 * kib)                                                                    \
  /* to_host_threads applies only to launches of this size; shorter ones end within 0.2 ms. */     \
  X(to_host_bytes_min, 8 * mib)                                                                    \
  /* The largest tile, which one warp moves, in a copy over the bus. */                            \
  X(bus_tile, 16 * kib)                                                                            \
  /* The largest tile, which one warp moves, in a copy within a GPU. */                            \
  X(local_tile, 32 * kib)                                                                          \
  /* The largest tile in a conversion that needs no table, in bytes of the wider type. */          \
  X(convert_tile, 2 * kib)                                                                         \
  /* With this many blocks for each SM, the fill kernel is as fast as the driver's memset. */      \
  X(fill_blocks_per_sm, 64)                                                                        \
  /* A copy whose runs are at most this long takes the tiled kernel, or on the host a box_grid. */ \
  X(permuted_run_max, 64)                                                                          \
  /* The tiled kernel beats the strided one only on a copy of at least this size. */               \
  X(tiled_min, 4 * kib)                                                                            \
  /* The tiled kernel beats the strided one only if its tiles have at least this many bytes. */    \
  X(tiled_tile_min, 128)                                                                           \
  /* The most source bytes in one tile of the tiled kernel. */                                     \
  X(tiled_tile, 32 * kib)                                                                          \
  /* The most source bytes in a row of the tiled kernel's tile. The rest of a tile lengthens */    \
  /* the destination's rows, since it is writing half a cache line that is slow. */                \
  X(tiled_row, 128)                                                                                \
  /* From this size, a pageable piece that the GPU rearranges or converts goes through scratch. */ \
  X(staged_two_hops_min, 32 * kib)                                                                 \
  /* From this size, a pinned piece that the GPU rearranges or converts goes through scratch. */   \
  X(pinned_two_hops_min, 1 * mib)                                                                  \
  /* From this size, a copy_blocks over the bus goes through scratch. */                           \
  X(blocks_two_hops_min, 16 * mib)                                                                 \
  /* With longer runs than this on the GPU's side, a kernel fills the bus without scratch. */      \
  X(two_hops_run_max, 2 * kib)                                                                     \
  /* A list of host runs of this length keeps the copy engine near the bus's full rate. */         \
  X(engine_run_min, 256 * kib)                                                                     \
  /* A transfer through scratch moves this many bytes at a time. */                                \
  X(scratch_round, bounds::scratch_slot)                                                           \
  /* A transfer through scratch is cut so that its runs on the GPU have this length. */            \
  X(scratch_box_run, 256)                                                                          \
  /* From this size, a permuted host copy is cut into the cache-sized boxes of a box_grid. */      \
  X(host_boxes_min, 512)                                                                           \
  /* The size of one box of a permuted host copy. */                                               \
  X(host_box, bounds::host_box)                                                                    \
  /* The boxes of a permuted host copy are shaped to have runs of this length. */                  \
  X(host_box_run, 256)                                                                             \
  /* Host conversions and shuffles use AVX2 or NEON where there is any, unless this is 0. */       \
  X(wide_vectors, 1)                                                                               \
  /* A checksum on the host uses vectors of at most this many bytes. With 0 it uses a table. */    \
  X(crc_vector_max, 32)                                                                            \
  /* The CRC kernel's tiles are sized so that each SM gets about this many. With more the SMs */   \
  /* finish closer together, but each costs a trip over the bus and a step on the host. */         \
  X(crc_tiles_per_sm, 16)                                                                          \
  /* The smallest tile of the CRC kernel. It must be a power of two. */                            \
  X(crc_tile_min, 32 * kib)                                                                        \
  /* The largest tile of the CRC kernel. It must be a power of two. */                             \
  X(crc_tile_max, 1 * mib)                                                                         \
  /* The checksum of a file or of strided memory is taken of a copy, this much at a time. */       \
  X(crc_copy_max, 64 * mib)                                                                        \
  /* A staged transfer, or a file transfer, is cut into about this many chunks. */                 \
  X(chunks_wanted, 8)                                                                              \
  /* The smallest chunk. Shorter ones lose more to driver calls than they gain in overlap. */      \
  X(chunk_min, 256 * kib)                                                                          \
  /* The largest chunk, which must fit in one slab of the staging arena. */                        \
  X(chunk_max, bounds::staging_slab)                                                               \
  /* A transfer's ring is a stream's whole staging quota: 10 to 35% faster than 16 MiB. */         \
  X(ring_bytes, bounds::staging / 4)                                                               \
  /* copy_batch stages uploads of this size first. Mixed with short ones, they are 12% slower. */  \
  X(staged_first_min, 2 * mib)                                                                     \
  /* A transfer writes up to this many files side by side. */                                      \
  X(files_at_once, 8)                                                                              \
  /* Files that are written side by side take turns, and get this many bytes in a turn. */         \
  X(file_stripe, 1 * mib)                                                                          \
  /* One file read takes in gaps up to this size. Even a cached 7 KiB costs less than a call. */   \
  X(file_gap_max, 16 * kib)                                                                        \
  /* A cached chunk is read in one segment for each thread, but in none shorter than this. */      \
  X(cached_segment, 256 * kib)                                                                     \
  /* The longest cached read. Long ones gain 10% on 4 cores, but on 16 leave threads idle. */      \
  X(cached_segment_max, 1 * mib)                                                                   \
  /* This many threads reading the page cache fill the bus. The caller gains 3% by not helping. */ \
  X(readers_for_bus, 15)                                                                           \
  /* The most bytes in one read that goes to the disk. */                                          \
  X(cold_segment, 1 * mib)                                                                         \
  /* The most bytes in one direct write. At 1 MiB, a virtual disk is 7% slower. */                 \
  X(direct_write_max, 4 * mib)                                                                     \
  /* How many reads or writes a transfer keeps in flight on the disk. */                           \
  X(disk_threads, 32)                                                                              \
  /* A file transfer below this size goes through the page cache by default. */                    \
  X(direct_io_min, 1 * mib)                                                                        \
  /* A single write below this size goes through the page cache by default. */                     \
  X(direct_write_min, 64 * kib)                                                                    \
  /* A file transfer reads into or writes from host runs of this length without a copy. */         \
  X(in_place_min, 32 * kib)                                                                        \
  /* A file is filled from a block of this size that repeats the pattern. */                       \
  X(file_fill_block, 256 * kib)                                                                    \
  /* A host copy is cut into about this many grains, each of which one thread copies. */           \
  X(grains_wanted, 32)                                                                             \
  /* The fewest bytes of a host copy that a thread takes at a time. */                             \
  X(grain_min, 16 * kib)                                                                           \
  /* The most bytes of a host copy that a thread takes at a time. */                               \
  X(grain_max, 256 * kib)                                                                          \
  /* For a host copy below this size, waking a worker costs as much as it saves. */                \
  X(threaded_min, 128 * kib)                                                                       \
  /* After a pause, threaded_min is this many times as large: at 1 MiB, waking loses 50%. */       \
  X(waking_factor, 16)                                                                             \
  /* Uploads from this size fill their chunks with streaming stores, which gain 25 to 90%. */      \
  X(streaming_up_min, 128 * kib)                                                                   \
  /* Larger uploads avoid streaming stores, which lose 20% at 1 GiB, as memory bandwidth binds. */ \
  X(streaming_up_max, 128 * mib)                                                                   \
  /* Downloads from this size outgrow the cache, and gain 10% from streaming stores. */            \
  X(streaming_down_min, 32 * mib)                                                                  \
  /* Host copies from this size outgrow the cache, and gain 10% from streaming stores. */          \
  X(streaming_host_min, 16 * mib)                                                                  \
  /* An untouched destination of this size is faulted in before the copy. That gains 60 to 100% */ \
  /* on huge pages and 25% on small ones; at 16 MiB, small ones lose a fifth on some hosts. */     \
  X(fault_in_min, 32 * mib)                                                                        \
  /* This much is faulted in at a time, so that a file's pages are not written back empty. */      \
  X(fault_in_window, 256 * mib)                                                                    \
  /* Only runs of this length are faulted in, since that can take a system call for each. */       \
  X(fault_in_run_min, 64 * kib)                                                                    \
  /* From this size malloc maps new memory, so tobytes() asks for huge pages. */                   \
  X(huge_bytes_min, 32 * mib)                                                                      \
  /* From this size, new pinned memory is faulted in by the workers and then registered. */        \
  X(registered_min, 16 * mib)                                                                      \
  /* Each worker faults in this much of new pinned memory at a time. */                            \
  X(registered_grain, 8 * mib)                                                                     \
  /* A host copy that overlaps itself goes in slices of this size, so that Ctrl-C is heard. */     \
  X(move_slice, 4 * mib)                                                                           \
  /* How far ahead to prefetch, since the hardware prefetcher stops at the end of each page. */    \
  X(lookahead, 2 * kib)                                                                            \
  /* A host copy up to this size takes about a microsecond, and is done with the GIL held. */      \
  X(gil_bytes_max, 32 * kib)                                                                       \
  /* A bytes object up to this size is read during the call, so it needs no hold. */               \
  X(borrowed_bytes_max, 64 * kib)                                                                  \
  /* gather joins bytes objects of up to this mean size, which is cheaper than planning them. */   \
  X(joined_piece_max, 1 * kib)                                                                     \
  /* gather joins bytes objects only if there are this many, to pay for the extra copy. */         \
  X(joined_pieces_min, 16)                                                                         \
  /* gather joins bytes objects, with the GIL held, up to this total, which fits the cache. */     \
  X(joined_bytes_max, 512 * kib)                                                                   \
  /* An aio transfer that copies up to this much on the host may run on the event loop. */         \
  X(loop_bytes_max, 256 * kib)                                                                     \
  /* Without kernels, an aio transfer on the event loop makes at most this many driver calls. */   \
  X(loop_driver_calls_max, 8)                                                                      \
  /* With this many callbacks on a stream, aio transfers become jobs. The driver blocks at 56. */  \
  X(loop_backlog_max, 8)                                                                           \
  /* A Batch does a fill of up to this size as a copy, which can share a launch. */                \
  X(fill_as_copy_max, 256 * kib)                                                                   \
  /* Up to this many bytes, a Batch's copies within the GPU join the launch of its bus copies. */  \
  X(joined_launch_max, 512 * kib)                                                                  \
  /* A call with this many operands gives them to the stream as one hold. */                       \
  X(batch_hold_min, 128)                                                                           \
  /* A stream checks its fences after this many holds. That spreads the cost of the queries, */    \
  /* and bounds the holds of a stream that nobody waits for. */                                    \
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

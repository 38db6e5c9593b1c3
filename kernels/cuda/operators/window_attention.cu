// Attention over a sorted pattern that is dense enough for a block's queries to share their keys.
//
// The keys and values slide through shared memory once, a segment at a time. Every query must be
// done with a segment before it leaves, and may run ahead into those after it. That evens out how
// many pairs each has in a segment, so the 8 queries of a warp are seldom idle.
#include <climits>

#include "kernels/cuda/operators/octet_attention.cuh"
#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/async_barrier.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kSegmentBytes = 32 << 10;
constexpr int kSegments = 7;
// A warp may be this many segments ahead of the slowest, less one.
constexpr int kLag = 2;
// Those that the slowest warp has loaded its share of, from the fastest warp's on.
constexpr int kOpenSegments = kSegments - 2 * kLag + 1;

constexpr int ThreadsFor(int panels) { return 1024 / panels; }
constexpr unsigned kWindowBytes = kSegments * kSegmentBytes;
// A row of zeros follows the window.
constexpr int kSharedBytes = kWindowBytes + 512;

__device__ unsigned Wrap(unsigned bytes) { return min(bytes, bytes - kWindowBytes); }

// Walks every fourth pair of a row, from pair `lane / 8` on.
class Cursor {
 public:
  __device__ Cursor(const int* columns, Row row)
      : columns_(columns), slot_(row.first_slot + Lane() / 8), end_(row.first_slot + row.count) {
    for (int i = Lane() / 8 * 32; i < row.count; i += 128)
      PrefetchToL2(columns + row.first_slot + i);
    LoadIf(slot_ < end_, columns + slot_, ahead_);
    AdvanceIf(true);
  }

  // Past the end, it is beyond any.
  __device__ int column() const { return column_; }

  __device__ void AdvanceIf(bool advances) {
    if (advances) column_ = slot_ < end_ ? ahead_ : INT_MAX;
    if (advances) slot_ += 4;
    LoadIf(advances && slot_ < end_, columns_ + slot_, ahead_);
  }

 private:
  const int* columns_;
  int slot_;  // Of `ahead_`.
  int end_;
  int column_ = 0;
  int ahead_ = 0;
};

// From the least of the block's columns to past the greatest.
__device__ Range ColumnsOfBlock(const Pattern& pattern, Row row) {
  __shared__ int ends[2][32];
  const int warps = Threads() / 32;
  ends[0][Warp()] = __reduce_min_sync(kWholeWarp, row.count > 0 ? pattern.column(row, 0) : INT_MAX);
  ends[1][Warp()] =
      __reduce_max_sync(kWholeWarp, row.count > 0 ? pattern.column(row, row.count - 1) + 1 : 0);
  __syncthreads();
  const int end = __reduce_max_sync(kWholeWarp, ends[1][Lane() % warps]);
  return {min(end, __reduce_min_sync(kWholeWarp, ends[0][Lane() % warps])), end};
}

template <typename T, int kPanels>
__global__ void __launch_bounds__(ThreadsFor(kPanels), 1) Attend(const SparseAttentionParams p) {
  using Queries = EightQueries<T, kPanels>;
  constexpr int kKeyBytes = 2 * Queries::kRowBytes;
  constexpr int kSegmentKeys = kSegmentBytes / kKeyBytes;
  constexpr int kRows = ThreadsFor(kPanels) / 4;
  extern __shared__ __align__(128) std::byte window[];
  __shared__ uint64_t barriers[kLag];

  // A block's rows are of one matrix.
  const int tiles = CeilDiv(p.masks.queries, kRows);
  const int matrix = static_cast<int>(p.rows.begin) / p.masks.queries + blockIdx.x / tiles;
  const int first = matrix * p.masks.queries + blockIdx.x % tiles * kRows + 8 * Warp();
  const Range own = {static_cast<int>(p.rows.begin),
                     min(static_cast<int>(p.rows.end), (matrix + 1) * p.masks.queries)};
  const int index = first + Lane() % 8;
  const Row row = own.contains(index) ? p.pattern.rows[index] : Row{};
  const int64_t query = first + Lane() / 4;
  Queries queries(own.contains(query) ? static_cast<const T*>(p.q) + query * p.dim : nullptr,
                  p.dim);
  Cursor cursor(p.pattern.columns, row);

  std::byte* zeros = window + kWindowBytes;
  if (Thread() < kKeyBytes / 4) reinterpret_cast<int*>(zeros)[Thread()] = 0;
  if (Thread() < kLag) InitBarrier(barriers[Thread()], Threads());
  const Range columns = ColumnsOfBlock(p.pattern, row);

  // Each call starts copying the next segment. A thread takes the same chunk of several rows.
  constexpr int kKeysAtOnce = 16 * ThreadsFor(kPanels) / kKeyBytes;
  const int chunk = threadIdx.x % Queries::kChunks;
  const bool of_values = (threadIdx.x & Queries::kChunks) != 0;
  const unsigned row_bytes = (of_values ? p.value_dim : p.dim) * sizeof(T);
  const std::byte* source = static_cast<const std::byte*>(of_values ? p.v : p.k) + 16 * chunk;
  unsigned key = columns.begin + 16 * threadIdx.x / kKeyBytes;
  unsigned free_bytes = 0;
  const auto load = [&] {
#pragma unroll
    for (int i = 0; i < kSegmentKeys; i += kKeysAtOnce, key += kKeysAtOnce) {
      CopyAsync(window + free_bytes + i * kKeyBytes + 16 * threadIdx.x,
                source + uint64_t{key} * row_bytes, key < columns.end && 16 * chunk < row_bytes);
    }
    CommitCopies();
    free_bytes = Wrap(free_bytes + kSegmentBytes);
  };
  for (int segment = 0; segment < kSegments - kLag; ++segment) load();
  AwaitCopies<0>();
  __syncthreads();

  const auto scale = static_cast<float>(p.scale) * kLog2E;
  const bool masked = p.masks.padding != nullptr || p.masks.pairs != nullptr;
  unsigned segment = 0;
  for (int start = columns.begin; start < columns.end; start += kSegmentKeys, ++segment) {
    if (segment >= kLag) AwaitBarrier(barriers[segment % kLag], segment / kLag - 1);
    const unsigned start_bytes = Wrap(free_bytes + kLag * kSegmentBytes);
    load();
    while (__any_sync(kWholeWarp, cursor.column() < start + kSegmentKeys)) {
      const bool open = cursor.column() < start + kOpenSegments * kSegmentKeys;
      bool kept = open;
      if (masked) kept = open && p.masks.of(index).keeps(cursor.column());
      const unsigned place = Wrap(start_bytes + (cursor.column() - start) * unsigned{kKeyBytes});
      cursor.AdvanceIf(open);
      queries.Add(SharedAddress(window) + (kept ? place : kWindowBytes),
                  __ballot_sync(kWholeWarp, kept), scale);
    }
    // Passing this barrier says both that the segment is free, and that a later one has landed.
    AwaitCopies<0>();
    Arrive(barriers[segment % kLag]);
  }
  queries.Finish(own.contains(query) ? static_cast<T*>(p.y) + query * p.value_dim : nullptr,
                 p.value_dim);
}

}  // namespace

bool RunInWindow(const SparseAttentionParams& params, const Target& on) {
  const int panels = CeilDiv(std::max(params.dim, params.value_dim), 64);
  if (SizeOf(params.dtype) != 2 || panels > 2 ||
      on.limits.shared_bytes_per_block < kSharedBytes + 1024) {
    return false;
  }
  // Otherwise it is less work to fetch each pair's key alone.
  const int rows = ThreadsFor(panels) / 4;
  const int queries = params.masks.queries;
  if (params.sorted_density * std::min(rows, queries) < 1.5) return false;

  const int64_t matrices = CeilDiv(params.rows.end, queries) - params.rows.begin / queries;
  const Grid grid = {dim3(matrices * CeilDiv(queries, rows)), ThreadsFor(panels), kSharedBytes};
  const auto launch = [&]<typename T>(T) {
    Launch(panels == 1 ? Attend<T, 1> : Attend<T, 2>, grid, {on.stream, /*overlap=*/false}, params);
  };
  params.dtype == DType::kFloat16 ? launch(__half{}) : launch(__nv_bfloat16{});
  return true;
}

}  // namespace winnow::cuda

// Attention over a sorted pattern that is dense enough for a block's queries to share their keys.
//
// The keys and values slide through shared memory once, a segment at a time. Every query must be
// done with a segment before it leaves, and may run ahead into those after it. That evens out how
// many pairs each has in a segment, so the 8 queries of a warp are seldom idle.
#include <climits>

#include "kernels/cuda/operators/octet_attention.cuh"
#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kSegmentBytes = 32 << 10;
constexpr int kSegments = 7;
// A warp may be this many segments ahead of the slowest, less one.
constexpr int kLag = 2;
// What is neither being loaded, nor still in use by the slowest.
constexpr int kOpenSegments = kSegments - 2 * kLag;

constexpr int ThreadsFor(int panels) { return 1024 / panels; }
// A row of zeros follows the segments.
constexpr int kSharedBytes = kSegments * kSegmentBytes + 512;

// Walks the columns of query `lane % 8`, whose four lanes hold four at a time.
class Cursor {
 public:
  static constexpr int kEnd = INT_MAX;

  __device__ Cursor(const Pattern& pattern, Row row)
      : next_(pattern.columns + row.first_slot + Lane() / 8), left_(row.count - Lane() / 8) {
    for (int i = Lane() / 8 * 32; i < row.count; i += 128) PrefetchToL2(next_ - Lane() / 8 + i);
    held_ = Fetch();
    ahead_ = Fetch();
  }

  // The column of pair `lane / 8 % 2` of the next two.
  __device__ int Peek() const {
    const int index = used_ + Lane() / 8 % 2;
    const int column = __shfl_sync(kWholeWarp, held_, 8 * index + Lane() % 8);
    return index < 4 ? column : kEnd;
  }

  // Past the pairs whose lanes are set in `taken`.
  __device__ void Advance(unsigned taken) {
    used_ += __popc(taken & 0x101 << Lane() % 8);
    if (used_ < 4) return;
    used_ = 0;
    held_ = ahead_;
    ahead_ = Fetch();
  }

 private:
  __device__ int Fetch() {
    const int column = left_ > 0 ? *next_ : kEnd;
    next_ += 4;
    left_ -= 4;
    return column;
  }

  const int* next_;
  int left_;
  int held_;
  int ahead_;
  int used_ = 0;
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
  using Queries = Octet<T, kPanels>;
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
  Queries queries(own.contains(query) ? static_cast<const T*>(p.q) + query * p.dim : nullptr, p.dim);
  Cursor cursor(p.pattern, row);

  std::byte* zeros = window + kSegments * kSegmentBytes;
  if (Thread() < kKeyBytes / 4) reinterpret_cast<int*>(zeros)[Thread()] = 0;
  if (Thread() < kLag) InitBarrier(barriers[Thread()], Threads() / 32);
  const Range columns = ColumnsOfBlock(p.pattern, row);

  // A thread copies the same chunk of several keys, or values.
  const int chunk = Thread() % Queries::kChunks;
  const bool of_values = Thread() / Queries::kChunks % 2 == 1;
  const int width = of_values ? p.value_dim : p.dim;
  const T* source = static_cast<const T*>(of_values ? p.v : p.k) + 8 * chunk;
  const auto load = [&](unsigned segment) {
#pragma unroll
    for (int bytes = 0; bytes < kSegmentBytes; bytes += 16 * ThreadsFor(kPanels)) {
      const int key = columns.begin + segment * kSegmentKeys + (bytes + 16 * Thread()) / kKeyBytes;
      if (key >= columns.end) break;
      CopyAsync(window + segment % kSegments * kSegmentBytes + bytes + 16 * Thread(),
                source + int64_t{key} * width, 8 * chunk < width);
    }
    CommitCopies();
  };
  for (int segment = 0; segment < kSegments - kLag; ++segment) load(segment);
  AwaitCopies<1>();
  __syncthreads();

  const auto scale = static_cast<float>(p.scale) * kLog2E;
  const bool masked = p.masks.padding != nullptr || p.masks.pairs != nullptr;
  int column = cursor.Peek();
  for (int segment = 0; segment * kSegmentKeys < columns.size(); ++segment) {
    if (segment >= kLag) AwaitBarrier(barriers[segment % kLag], segment / kLag - 1);
    load(segment + kSegments - kLag);
    const int start = columns.begin + segment * kSegmentKeys;
    while (__any_sync(kWholeWarp, column < start + kSegmentKeys)) {
      const bool open = column < start + kOpenSegments * kSegmentKeys;
      const bool kept = open && (!masked || p.masks.of(index).keeps(column));
      const unsigned place = static_cast<unsigned>(column - columns.begin) % (kSegments * kSegmentKeys);
      cursor.Advance(__ballot_sync(kWholeWarp, open));
      column = cursor.Peek();
      queries.Add(kept ? window + place * kKeyBytes : zeros, __ballot_sync(kWholeWarp, kept), scale);
    }
    // Passing this barrier says both that the segment is free, and that a later one has landed.
    AwaitCopies<1>();
    __syncwarp();
    if (Lane() == 0) Arrive(barriers[segment % kLag]);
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

// Segmented top-k: radix selection, then a sort of just the results.
#include <cub/device/device_segmented_radix_sort.cuh>

#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/primitives/radix_select.cuh"

namespace winnow::cuda {
namespace {

constexpr int kBatch = 16;  // Loads in flight per thread.
constexpr int kGatherThreads = 256;

template <typename T>
using RankFor = decltype(RankOf(Wide<T>{}));

// The scratch holds the survivors' ranks, then these two.
WINNOW_ANYWHERE int* Indices(const TopKParams& params) {
  return static_cast<int*>(params.scratch) + 2 * params.survivors();
}
WINNOW_ANYWHERE int* Arrivals(const TopKParams& params) {
  return Indices(params) + params.survivors();
}

// A block per segment takes its first slice. Then, a block per multiple of `length` takes the slice
// that starts next, if the same segment has one.
template <typename T>
__global__ void __launch_bounds__(SelectShape::kMaxThreads)
    SelectSegments(TopKParams params, int length) {
  extern __shared__ __align__(16) std::byte shared[];
  int segment = static_cast<int>(blockIdx.x);
  int number = 0;
  if (segment >= params.segments) {
    const int position = (segment - params.segments) * length;
    segment = FindLast(params.segments, [&](int i) { return params.offsets[i] <= position; });
    if (position < params.offsets[segment]) return;
    number = (position - params.offsets[segment]) / length + 1;
  }
  const int first = params.offsets[segment];
  const int count = params.offsets[segment + 1] - first;
  const int first_result = params.result_offsets[segment];
  const int k = params.result_offsets[segment + 1] - first_result;
  if (k == 0 || number >= CeilDiv(count, length)) return;

  // Segments with several slices start in different multiples of `length`, which leaves room to
  // align.
  using Rank = RankFor<T>;
  const int64_t place = RoundUp(int64_t{first}, 4) + first / length * 4;
  const Slice<Rank> slice = {number, length, static_cast<Rank*>(params.scratch) + place,
                             Indices(params) + place, Arrivals(params) + first / length};
  const T* scores = static_cast<const T*>(params.scores) + first;
  const int size = slice.size(count);
#pragma unroll 1
  for (int base = Thread(); base < RoundUp(size, 4); base += kBatch * Threads()) {
    T batch[kBatch];
    for (int i = 0, index = base; i < kBatch; ++i, index += Threads()) {
      batch[i] = index < size ? scores[slice.begin() + index] : static_cast<T>(NAN);
    }
#pragma unroll
    for (int i = 0, index = base; i < kBatch; ++i, index += Threads()) {
      if (index >= RoundUp(size, 4)) break;
      reinterpret_cast<Rank*>(shared)[index] = RankOf(static_cast<Wide<T>>(batch[i]));
    }
  }

  int* indices = params.indices + first_result;
  if (!ChooseAcrossSlices(slice, reinterpret_cast<Four<Rank>*>(shared), count, k, indices)) return;
  for (int slot = Thread(); slot < k; slot += Threads()) {
    static_cast<T*>(params.values)[first_result + slot] = scores[indices[slot]];
    indices[slot] += first;
  }
}

template <typename T>
__global__ void RankResults(TopKParams params, uint64_t* ranks) {
  const int64_t i = params.first_result + int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  if (i < params.results)
    ranks[i] = RankOf(static_cast<Wide<T>>(static_cast<T*>(params.values)[i]));
}

template <typename T>
__global__ void GatherSorted(TopKParams params, const int* sorted) {
  const int64_t i = params.first_result + int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  if (i >= params.results) return;
  params.indices[i] = sorted[i];
  static_cast<T*>(params.values)[i] = static_cast<const T*>(params.scores)[sorted[i]];
}

// The sort is stable, so ties stay in order of index.
template <typename T>
void SortResults(const TopKParams& params, const Target& on) {
  cudaStream_t stream = on.stream;
  const int64_t n = params.results;
  auto* scratch = static_cast<uint64_t*>(params.scratch);
  cub::DoubleBuffer<uint64_t> ranks(scratch, scratch + n);
  cub::DoubleBuffer<int> indices(params.indices, reinterpret_cast<int*>(scratch + 2 * n));
  size_t spare_bytes = params.scratch_bytes() - 24 * n;
  const int64_t blocks = CeilDiv(n - params.first_result, kGatherThreads);
  RankResults<T><<<blocks, kGatherThreads, 0, stream>>>(params, scratch);
  if (on.cleared_error == cudaSuccess) on.cleared_error = cudaPeekAtLastError();
  const cudaError_t sorted = cub::DeviceSegmentedRadixSort::SortPairsDescending(
      scratch + 3 * n, spare_bytes, ranks, indices, params.results, params.segments,
      params.result_offsets, params.result_offsets + 1, 0, 8 * sizeof(Wide<T>), stream);
  if (on.cleared_error == cudaSuccess) on.cleared_error = sorted;
  if (on.cleared_error != cudaSuccess) return;
  GatherSorted<T><<<blocks, kGatherThreads, 0, stream>>>(params, indices.Current());
}

// Here `slices` counts the blocks beyond one per segment.
SelectShape ChooseTopKShape(const TopKParams& params, int rank_bytes, const DeviceLimits& limits) {
  const auto bytes = [&](int slice) { return slice * rank_bytes + SelectShape::kFixedBytes; };
  // Longer slices leave fewer survivors, which a single block must go through.
  int slice = TopKParams::kSlice;
  while (bytes(2 * slice) <= limits.shared_bytes_per_block &&
         2 * slice <= params.count / limits.multiprocessors) {
    slice *= 2;
  }
  const int further = params.longest > slice ? (params.count - 1) / slice + 1 : 0;
  slice = std::min(slice, RoundUp(std::max(1, params.longest), 4));
  const int resident =
      limits.multiprocessors * (limits.shared_bytes_per_multiprocessor / bytes(slice));
  return {slice, further,
          SelectThreads(slice / 8, std::min(params.segments + further, resident), limits)};
}

}  // namespace

void Run(const TopKParams& params, const Target& on) {
  if (params.results == params.first_result) return;
  cudaStream_t stream = on.stream;
  ForFloatType(params.dtype, [&]<typename T>(T) {
    constexpr int kRankBytes = sizeof(RankFor<T>);
    const SelectShape shape = ChooseTopKShape(params, kRankBytes, on.limits);
    if (shape.slices > 0) cudaMemsetAsync(Arrivals(params), 0, shape.slices * sizeof(int), stream);
    Launch(SelectSegments<T>,
           {dim3(params.segments + shape.slices), shape.threads, shape.slice * kRankBytes},
           {stream, /*overlap=*/false}, params, shape.slice);
    if (params.sorted) SortResults<T>(params, on);
  });
}

}  // namespace winnow::cuda

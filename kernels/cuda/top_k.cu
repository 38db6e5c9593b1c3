// Segmented top-k: radix selection, then a sort of just the results.
#include <cub/device/device_segmented_radix_sort.cuh>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/radix_select.cuh"

namespace winnow::cuda {
namespace {

constexpr int kGatherThreads = 256;

// `ranks` is null unless the results are to be sorted.
template <typename T>
__global__ void __launch_bounds__(kSelectThreads)
    SelectSegments(TopKParams params, uint64_t* ranks) {
  const int first = params.offsets[blockIdx.x];
  const int first_result = params.result_offsets[blockIdx.x];
  const T* scores = static_cast<const T*>(params.scores) + first;
  ChooseBest(scores, params.offsets[blockIdx.x + 1] - first,
             params.result_offsets[blockIdx.x + 1] - first_result, [&](int slot, int index) {
               params.indices[first_result + slot] = first + index;
               if (ranks == nullptr) {
                 static_cast<T*>(params.values)[first_result + slot] = scores[index];
               } else {
                 ranks[first_result + slot] = RankOf(static_cast<Wide<T>>(scores[index]));
               }
             });
}

template <typename T>
__global__ void GatherSorted(TopKParams params, const int* sorted) {
  const int64_t i = int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  if (i >= params.results) return;
  params.indices[i] = sorted[i];
  static_cast<T*>(params.values)[i] = static_cast<const T*>(params.scores)[sorted[i]];
}

}  // namespace

void TopK(const TopKParams& params, cudaStream_t stream) {
  ForFloatType(params.dtype, [&]<typename T>(T) {
    auto* scratch = static_cast<uint64_t*>(params.scratch);
    SelectSegments<T>
        <<<params.segments, kSelectThreads, 0, stream>>>(params, params.sorted ? scratch : nullptr);
    if (!params.sorted) return;

    // The sort is stable, so ties stay in order of index.
    const int64_t n = params.results;
    cub::DoubleBuffer<uint64_t> ranks(scratch, scratch + n);
    cub::DoubleBuffer<int> indices(params.indices, reinterpret_cast<int*>(scratch + 2 * n));
    size_t spare_bytes = params.scratch_bytes() - 24 * n;
    cub::DeviceSegmentedRadixSort::SortPairsDescending(
        scratch + 3 * n, spare_bytes, ranks, indices, params.results, params.segments,
        params.result_offsets, params.result_offsets + 1, 0, 8 * sizeof(Wide<T>), stream);
    GatherSorted<T>
        <<<CeilDiv(n, kGatherThreads), kGatherThreads, 0, stream>>>(params, indices.Current());
  });
}

}  // namespace winnow::cuda

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerProduct = 8;
constexpr int kProductsPerBlock = kThreads / kLanesPerProduct;

template <typename T>
__global__ void ProductsKernel(SparseDotProductParams params, int64_t products) {
  const int64_t entry = int64_t{blockIdx.x} * kProductsPerBlock + threadIdx.x / kLanesPerProduct;
  const int lane = Lane() % kLanesPerProduct;
  Wide<T> sum = 0;
  if (entry < products) {
    const int64_t row = entry / params.picks;
    const T* q = static_cast<const T*>(params.q) + row * params.dim;
    const T* k = static_cast<const T*>(params.k) +
                 (row / params.queries * params.keys + params.indices[entry]) * params.dim;
#pragma unroll 4
    for (int64_t c = lane; c < params.dim; c += kLanesPerProduct) {
      sum += static_cast<Wide<T>>(q[c]) * static_cast<Wide<T>>(k[c]);
    }
  }
  sum = LaneSum<1, kLanesPerProduct>(sum);
  if (entry < products && lane == 0) static_cast<T*>(params.products)[entry] = static_cast<T>(sum);
}

}  // namespace

void SparseDotProduct(const SparseDotProductParams& params, cudaStream_t stream) {
  const int64_t products = params.batch * params.queries * params.picks;
  ForFloatType(params.dtype, [&]<typename T>(T) {
    ProductsKernel<T>
        <<<CeilDiv(products, kProductsPerBlock), kThreads, 0, stream>>>(params, products);
  });
}

}  // namespace winnow::cuda

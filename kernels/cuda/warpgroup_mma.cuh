// Products of 64 x 64 tiles by a warpgroup of four warps: with wgmma on Hopper, and elsewhere with
// mma, which leaves the same elements in the same lanes.
//
// Element [j][i] of a lane's Fragment is at row `16 * warp + lane / 4 + 8 * (i / 2)` and column
// `8 * j + 2 * (lane % 4) + i % 2`.
#pragma once

#include "kernels/cuda/panels.cuh"

namespace winnow::cuda {

using Fragment = float[8][4];
using Tile64 = Panels<64>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Between writing to shared memory and the barrier after which it is multiplied.
__device__ inline void PublishShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A panel with the 128-byte swizzle, whose groups of 8 rows are 1,024 bytes apart.
__device__ inline uint64_t Describe(const std::byte* start) {
  constexpr uint64_t kStride = 8 * kPanelBytes / 16;
  return (SharedAddress(start) & 0x3FFFF) / 16 | kStride << 16 | kStride << 32 | uint64_t{1} << 62;
}

// The compiler must not touch these registers between a wgmma and the wait for it.
__device__ inline void Pin(Fragment& c) {
  for (auto& four : c)
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3]));
}
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void AwaitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Inline assembly takes only literals, so the types and operands are spliced in.
#define WINNOW_FOUR(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define WINNOW_WGMMA_OF(type, operands, ...)                                               \
  asm volatile(                                                                            \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                          \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands   \
      : WINNOW_FOUR(0), WINNOW_FOUR(1), WINNOW_FOUR(2), WINNOW_FOUR(3), WINNOW_FOUR(4),    \
        WINNOW_FOUR(5), WINNOW_FOUR(6), WINNOW_FOUR(7)                                     \
      : __VA_ARGS__)
#define WINNOW_WGMMA(...)                    \
  if constexpr (std::is_same_v<T, __half>) { \
    WINNOW_WGMMA_OF("f16", __VA_ARGS__);     \
  } else {                                   \
    WINNOW_WGMMA_OF("bf16", __VA_ARGS__);    \
  }

// c += a b', over this many panels of both.
template <typename T>
__device__ void MultiplyRows(Tile64 a, Tile64 b, int panels, Fragment& c) {
  uint64_t left = Describe(a.data);
  uint64_t right = Describe(b.data);
  Pin(c);
#pragma unroll 1
  for (int panel = 0; panel < panels;
       ++panel, left += Tile64::kBytes / 16, right += Tile64::kBytes / 16) {
    BeginProducts();
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; chunk += 2) {
      WINNOW_WGMMA("%32, %33, 1, 1, 1, 0, 0;", "l"(left + chunk), "l"(right + chunk))
    }
  }
  AwaitProducts();
  Pin(c);
}

// sums[i] += a b[i], where `a` holds 16 columns per element and each b[i] is one panel.
template <typename T, int kPanels>
__device__ void MultiplyPanels(const uint4 (&a)[4], const Tile64 (&b)[kPanels],
                               Fragment (&sums)[kPanels]) {
  for (Fragment& c : sums) Pin(c);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Fragment& c = sums[i];
      WINNOW_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[k].x), "r"(a[k].y), "r"(a[k].z),
                   "r"(a[k].w), "l"(Describe(b[i].data) + 16 * k * kPanelBytes / 16))
    }
  }
  AwaitProducts();
  for (Fragment& c : sums) Pin(c);
}

#undef WINNOW_WGMMA
#undef WINNOW_WGMMA_OF
#undef WINNOW_FOUR

#else

__device__ inline void PublishShared() {}

template <typename T>
__device__ void MultiplyRows(Tile64 a, Tile64 b, int panels, Fragment& c) {
#pragma unroll 2
  for (int chunk = 0; chunk < kPanelChunks * panels; chunk += 2) {
    const uint4 left = LoadFourMatrices(a.at(Warp() % 4 * 16 + Lane() % 16, chunk + Lane() / 16));
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const uint4 right =
          LoadFourMatrices(b.at(8 * j + Lane() % 8 + Lane() / 16 * 8, chunk + Lane() / 8 % 2));
      Mma<T>(left, {right.x, right.y}, c[j]);
      Mma<T>(left, {right.z, right.w}, c[j + 1]);
    }
  }
}

template <typename T, int kPanels>
__device__ void MultiplyPanels(const uint4 (&a)[4], const Tile64 (&b)[kPanels],
                               Fragment (&sums)[kPanels]) {
#pragma unroll
  for (int n = 0; n < 16 * kPanels; ++n) {
    const int i = n / 16;
    const int k = n / 4 % 4;
    const int j = n % 4 * 2;
    const uint4 right = LoadFourMatricesTransposed(b[i].at(16 * k + Lane() % 16, j + Lane() / 16));
    Mma<T>(a[k], {right.x, right.y}, sums[i][j]);
    Mma<T>(a[k], {right.z, right.w}, sums[i][j + 1]);
  }
}

#endif

}  // namespace winnow::cuda

// Products of 64 x 64 tiles by a warpgroup of four warps: with wgmma on Hopper, and elsewhere with
// mma, which leaves the same elements in the same lanes.
//
// Element [j][i] of a lane's Fragment is at row `16 * warp + lane / 4 + 8 * (i / 2)` and column
// `8 * j + 2 * (lane % 4) + i % 2`.
#pragma once

#include "kernels/cuda/primitives/async_barrier.cuh"
#include "kernels/cuda/primitives/panels.cuh"

namespace winnow::cuda {

using Fragment = float[8][4];
using Tile64 = Panels<64>;
using Tile128 = Panels<128>;

__device__ inline int FragmentRow(int half) { return Warp() % 4 * 16 + Lane() / 4 + 8 * half; }
__device__ inline int FragmentColumn(int j) { return 8 * j + Lane() % 4 * 2; }

// Calls `body(element, half, column)`, for fragments that lie side by side.
template <int kCount, typename Body>
__device__ void ForEachElement(Fragment (&fragments)[kCount], const Body& body) {
#pragma unroll
  for (int n = 0; n < 32 * kCount; ++n) {
    body(fragments[n / 32][n / 4 % 8][n % 4], n % 4 / 2, FragmentColumn(n / 4) + n % 2);
  }
}

// As the left side of a product, with 16 columns per element.
template <typename T>
__device__ void AsLeftSide(const Fragment& x, uint4* left) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const auto pack = [&](int j, int i) { return Pack<T>(x[j][i], x[j][i + 1]); };
    left[k] = {pack(2 * k, 0), pack(2 * k, 2), pack(2 * k + 1, 0), pack(2 * k + 1, 2)};
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A panel with the 128-byte swizzle, whose groups of 8 rows are 1,024 bytes apart. A product that
// takes two panels abreast needs their distance.
__device__ inline uint64_t Describe(const std::byte* start,
                                    uint64_t panel_bytes = 8 * kPanelBytes) {
  constexpr uint64_t kStride = 8 * kPanelBytes / 16;
  return (SharedAddress(start) & 0x3FFFF) / 16 | panel_bytes / 16 << 16 | kStride << 32 |
         uint64_t{1} << 62;
}

// The compiler must not touch these registers between a wgmma and the wait for it.
__device__ inline void Pin(Fragment& c) {
  for (auto& four : c)
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3]));
}
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ inline void AwaitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// Until only the latest kPending groups of products still run, and so `c` is done.
template <int kPending, int kCount>
__device__ void AwaitGroups(Fragment (&c)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  for (Fragment& one : c) Pin(one);
}

// Inline assembly takes only literals, so the shapes, types and operands are spliced in.
#define WINNOW_FOUR(c) "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3])
#define WINNOW_FRAGMENT(c)                                                            \
  WINNOW_FOUR((c)[0]), WINNOW_FOUR((c)[1]), WINNOW_FOUR((c)[2]), WINNOW_FOUR((c)[3]), \
      WINNOW_FOUR((c)[4]), WINNOW_FOUR((c)[5]), WINNOW_FOUR((c)[6]), WINNOW_FOUR((c)[7])
#define WINNOW_FIRST_32                                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, "                                                                                      \
  "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WINNOW_FIRST_64                                                           \
  WINNOW_FIRST_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WINNOW_WGMMA(shape, operands, ...)                                                        \
  if constexpr (std::is_same_v<T, __half>) {                                                      \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }
#define WINNOW_WGMMA_64(c, operands, ...) \
  WINNOW_WGMMA("m64n64k16", "{" WINNOW_FIRST_32 "}, " operands, WINNOW_FRAGMENT(c) : __VA_ARGS__)
#define WINNOW_WGMMA_128(c, operands, ...)                                                \
  WINNOW_WGMMA("m64n128k16", "{" WINNOW_FIRST_64 "}, " operands, WINNOW_FRAGMENT((c)[0]), \
               WINNOW_FRAGMENT((c)[1]) : __VA_ARGS__)

// c += a b', over this many panels of both.
template <typename T>
__device__ void MultiplyRows(Tile64 a, Tile64 b, int panels, Fragment& c) {
  uint64_t left = Describe(a.data);
  uint64_t right = Describe(b.data);
#pragma unroll 1
  for (int panel = 0; panel < panels;
       ++panel, left += Tile64::kBytes / 16, right += Tile64::kBytes / 16) {
    // ptxas runs products one at a time if they are still under way at the end of a loop's body.
    Pin(c);
    BeginProducts();
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; chunk += 2) {
      WINNOW_WGMMA_64(c, "%32, %33, 1, 1, 1, 0, 0;", "l"(left + chunk), "l"(right + chunk))
    }
    AwaitProducts();
    Pin(c);
  }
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
      WINNOW_WGMMA_64(sums[i], "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[k].x), "r"(a[k].y),
                      "r"(a[k].z), "r"(a[k].w),
                      "l"(Describe(b[i].data) + 16 * k * kPanelBytes / 16))
    }
  }
  AwaitProducts();
  for (Fragment& c : sums) Pin(c);
}

// These two start a group of products, which AwaitGroups() ends. This is c = a b'.
template <typename T, int kPanels>
__device__ void StartRows(Tile64 a, Tile128 b, Fragment (&c)[2]) {
  const uint64_t left = Describe(a.data);
  const uint64_t right = Describe(b.data);
  for (Fragment& one : c) Pin(one);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < 4 * kPanels; ++k) {
    const uint64_t own_left = left + k / 4 * Tile64::kBytes / 16 + k % 4 * 2;
    const uint64_t own_right = right + k / 4 * Tile128::kBytes / 16 + k % 4 * 2;
    if (k == 0) {
      WINNOW_WGMMA_128(c, "%64, %65, 0, 1, 1, 0, 0;", "l"(own_left), "l"(own_right))
    } else {
      WINNOW_WGMMA_128(c, "%64, %65, 1, 1, 1, 0, 0;", "l"(own_left), "l"(own_right))
    }
  }
  CommitProducts();
}

// And this c += a b.
template <typename T, int kPanels>
__device__ void StartPanels(const uint4 (&a)[8], Tile128 b, Fragment (&c)[kPanels]) {
  const uint64_t first = Describe(b.data, Tile128::kBytes);
  for (Fragment& one : c) Pin(one);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const uint64_t right = first + 16 * k * kPanelBytes / 16;
    if constexpr (kPanels == 1) {
      WINNOW_WGMMA_64(c[0], "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[k].x), "r"(a[k].y),
                      "r"(a[k].z), "r"(a[k].w), "l"(right))
    } else {
      WINNOW_WGMMA_128(c, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(a[k].x), "r"(a[k].y),
                       "r"(a[k].z), "r"(a[k].w), "l"(right))
    }
  }
  CommitProducts();
}

#undef WINNOW_WGMMA_128
#undef WINNOW_WGMMA_64
#undef WINNOW_WGMMA
#undef WINNOW_FIRST_64
#undef WINNOW_FIRST_32
#undef WINNOW_FRAGMENT
#undef WINNOW_FOUR

#else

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

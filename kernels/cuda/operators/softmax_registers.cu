// Softmax over dense rows that fit in a block's registers, so that each is read once.
#include <bit>

#include "kernels/cuda/operators/softmax.cuh"

namespace winnow::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxPieces = 4;  // Of a thread.

// A thread's share of its row. Piece i starts at column(i).
template <typename T>
struct Share {
  static constexpr int kSize = Piece<T>::kSize;

  __device__ explicit Share(const SoftmaxRows& rows)
      : row(rows.part.begin + (blockIdx.x * blockDim.y + threadIdx.y)),
        first(row * rows.width),
        width(row < rows.part.end ? rows.width : 0),
        visible(rows.causal ? min(width, rows.visible(row)) : width) {}

  __device__ static int column(int i) { return (i * Threads() + Thread()) * kSize; }

  // What is not visible is not read, and has the bits of `filler` instead.
  template <int kPieces>
  __device__ void Load(const void* data, float filler, Piece<T> (&pieces)[kPieces]) const {
    uint32_t fill = __float_as_uint(filler);
    if constexpr (sizeof(T) == 2) fill = Pack<T>(filler, filler);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = column(i) < visible ? Piece<T>::At(static_cast<const T*>(data) + first + column(i))
                                      : Piece<T>{{fill, fill, fill, fill}};
    }
    if (visible % kSize == 0) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (column(i) != visible / kSize * kSize) continue;
      uint4& bits = pieces[i].bits;
      int seen = visible % kSize * 8 * sizeof(T);
      for (uint32_t* word : {&bits.x, &bits.y, &bits.z, &bits.w}) {
        *word = seen <= 0 ? fill : seen == 16 ? __byte_perm(*word, fill, 0x5410) : *word;
        seen -= 32;
      }
    }
  }

  __device__ void Store(void* data, int i, const float (&values)[kSize]) const {
    if (column(i) < width) Piece<T>::Store(static_cast<T*>(data) + first + column(i), values);
  }

  int64_t row;
  int64_t first;
  int width;
  int visible;
};

template <typename T, int kPieces, typename Body>
__device__ void ForEachElement(const Body& body) {
#pragma unroll
  for (int n = 0; n < kPieces * Piece<T>::kSize; ++n) body(n / Piece<T>::kSize, n % Piece<T>::kSize);
}

template <typename T, int kPieces, bool kLog>
__global__ void __launch_bounds__(kMaxThreads) Forward(const SoftmaxParams p) {
  const Share<T> share(p.rows);
  Piece<T> pieces[kPieces];
  share.Load(p.x.data, -kInfinity, pieces);
  float x[kPieces][Share<T>::kSize];
  ForEachElement<T, kPieces>([&](int i, int c) { x[i][c] = pieces[i][c]; });
  if (p.bias.data != nullptr) {
    const T* bias = static_cast<const T*>(p.bias.data) + share.row % p.bias_rows * p.rows.width;
    share.Load(bias - share.first, 0, pieces);
    ForEachElement<T, kPieces>([&](int i, int c) { x[i][c] += pieces[i][c]; });
  }

  float largest = Largest::kNeutral<float>;
  for (const auto& piece : x) {
    for (const float value : piece) largest = fmaxf(largest, value);
  }
  largest = AcrossRow<Largest>(largest);

  float total = 0;
  for (auto& piece : x) {
    for (float& value : piece) {
      const float weight = Exp(value - largest);
      total += weight;
      value = kLog ? value - largest : weight;
    }
  }
  const Normalizer<float> normalizer(AcrossRow<Total>(total), kLog);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    for (float& value : x[i]) value = kLog ? normalizer.LogShare(value) : normalizer.Share(value);
    share.Store(p.y.data, i, x[i]);
  }
}

template <typename T, int kPieces, bool kLog>
__global__ void __launch_bounds__(kMaxThreads) Backward(const SoftmaxBackwardParams p) {
  const Share<T> share(p.rows);
  Piece<T> y[kPieces];
  Piece<T> grad[kPieces];
  share.Load(p.y, kLog ? -kInfinity : 0, y);
  share.Load(p.grad_y, 0, grad);
  const auto slope = [&](int i, int c) { return Slope<float>{y[i][c], grad[i][c], kLog}; };

  float total = 0;
  ForEachElement<T, kPieces>([&](int i, int c) { total += slope(i, c).term(); });
  total = AcrossRow<Total>(total);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    // Unpacking again takes fewer registers than keeping what was unpacked.
    for (uint4* bits : {&y[i].bits, &grad[i].bits}) {
      asm volatile("" : "+r"(bits->x), "+r"(bits->y), "+r"(bits->z), "+r"(bits->w));
    }
    float values[Share<T>::kSize];
    ForEachElement<T, 1>([&](int, int c) { values[c] = slope(i, c).result(total); });
    share.Store(p.grad_x, i, values);
  }
}

template <typename T, int kPieces>
auto KernelFor(const SoftmaxParams& params) {
  return params.rows.log ? Forward<T, kPieces, true> : Forward<T, kPieces, false>;
}
template <typename T, int kPieces>
auto KernelFor(const SoftmaxBackwardParams& params) {
  return params.rows.log ? Backward<T, kPieces, true> : Backward<T, kPieces, false>;
}

template <typename Params>
bool LaunchIfSuited(const Params& params, DType dtype, const Target& on) {
  const SoftmaxRows& rows = params.rows;
  const int64_t bytes = int64_t{rows.width} * SizeOf(dtype);
  if (!rows.dense() || params.scale != 1 || dtype == DType::kFloat64 || bytes % 16 != 0 ||
      bytes > 16 * kMaxPieces * kMaxThreads) {
    return false;
  }
  const int pieces = static_cast<int>(bytes / 16);
  const bool few = pieces <= 2 * kMaxThreads && pieces * rows.part.size() < (1 << 19);
  const int wanted = CeilDiv(pieces, few ? 2 : kMaxPieces);
  const int threads = wanted < 32 ? std::bit_ceil<unsigned>(wanted) : RoundUp(wanted, 32);
  const dim3 block(threads, std::max(1, 128 / threads));
  ForCacheType(dtype, [&]<typename T>(T) {
    const auto kernel = few ? KernelFor<T, 2>(params) : KernelFor<T, kMaxPieces>(params);
    kernel<<<CeilDiv(rows.part.size(), block.y), block, 0, on.stream>>>(params);
  });
  return true;
}

}  // namespace

bool RunInRegisters(const SoftmaxParams& params, const Target& on) {
  const DType dtype = params.x.dtype;
  return params.y.dtype == dtype && (params.bias.data == nullptr || params.bias.dtype == dtype) &&
         LaunchIfSuited(params, dtype, on);
}

bool RunInRegisters(const SoftmaxBackwardParams& params, const Target& on) {
  return LaunchIfSuited(params, params.dtype, on);
}

}  // namespace winnow::cuda

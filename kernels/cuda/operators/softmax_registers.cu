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
      : row(rows.part.begin + int64_t{blockIdx.x} * blockDim.y + threadIdx.y),
        first(row * rows.width),
        width(row < rows.part.end ? rows.width : 0),
        visible(rows.causal ? min(width, rows.visible(row)) : width) {}

  __device__ static int column(int i) { return (i * Threads() + Thread()) * kSize; }
  // What a causal row cannot see is not read.
  __device__ bool sees(int i) const { return column(i) < visible; }
  __device__ Piece<T> Load(const void* data, int i) const {
    return sees(i) ? Piece<T>::At(static_cast<const T*>(data) + first + column(i)) : Piece<T>{};
  }
  __device__ void Store(void* data, int i, const float (&values)[kSize]) const {
    if (column(i) < width) Piece<T>::Store(static_cast<T*>(data) + first + column(i), values);
  }
  // Unpacks a piece, with `filler` for what is not visible.
  __device__ void Unpack(Piece<T> piece, int i, float filler, float (&values)[kSize]) const {
#pragma unroll
    for (int c = 0; c < kSize; ++c) values[c] = piece[c];
    if (column(i) + kSize <= visible) return;
#pragma unroll
    for (int c = 0; c < kSize; ++c) values[c] = column(i) + c < visible ? values[c] : filler;
  }

  int64_t row;
  int64_t first;
  int width;
  int visible;
};

template <typename T, int kPieces, bool kLog>
__global__ void __launch_bounds__(kMaxThreads) Forward(const SoftmaxParams p) {
  const Share<T> share(p.rows);
  Piece<T> pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces[i] = share.Load(p.x.data, i);

  float x[kPieces][Share<T>::kSize];
  float largest = Largest::kNeutral<float>;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) share.Unpack(pieces[i], i, -kInfinity, x[i]);
  if (p.bias.data != nullptr) {
    const T* bias = static_cast<const T*>(p.bias.data) + share.row % p.bias_rows * p.rows.width;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float terms[Share<T>::kSize];
      share.Unpack(share.Load(bias - share.first, i), i, 0, terms);
#pragma unroll
      for (int c = 0; c < Share<T>::kSize; ++c) x[i][c] += terms[c];
    }
  }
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
#pragma unroll
  for (int i = 0; i < kPieces; ++i) y[i] = share.Load(p.y, i), grad[i] = share.Load(p.grad_y, i);

  float total = 0;
  float values[Share<T>::kSize];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    share.Unpack(y[i], i, kLog ? -kInfinity : 0, values);
#pragma unroll
    for (int c = 0; c < Share<T>::kSize; ++c) total += Slope{values[c], grad[i][c], kLog}.term();
  }
  total = AcrossRow<Total>(total);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    // Unpacking again takes fewer registers than keeping what was unpacked.
    for (Piece<T>* piece : {&y[i], &grad[i]}) {
      asm("" : "+r"(piece->bits.x), "+r"(piece->bits.y), "+r"(piece->bits.z), "+r"(piece->bits.w));
    }
    share.Unpack(y[i], i, kLog ? -kInfinity : 0, values);
#pragma unroll
    for (int c = 0; c < Share<T>::kSize; ++c) {
      values[c] = Slope{values[c], grad[i][c], kLog}.result(total);
    }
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

// Softmax over dense rows that fit in a block's registers, so that each is read once.
#include <bit>

#include "kernels/cuda/operators/softmax.cuh"

namespace winnow::cuda {
namespace {

constexpr int kMaxThreads = 1024;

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

  // What is not visible is not read, and is `filler` instead.
  __device__ Piece<T> Load(const void* data, int i, float filler) const {
    const uint32_t fill = Repeat(filler);
    if (column(i) >= visible) return {{fill, fill, fill, fill}};
    return Piece<T>::At(static_cast<const T*>(data) + first + column(i));
  }

  template <int kPieces>
  __device__ void Load(const void* data, float filler, Piece<T> (&pieces)[kPieces]) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = Load(data, i, filler);
    if (visible % kSize == 0) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) HideRest(pieces[i], i, filler);
  }

  // For the piece in which a causal row ends.
  __device__ void HideRest(Piece<T>& piece, int i, float filler) const {
    if (column(i) != visible / kSize * kSize) return;
    const uint32_t fill = Repeat(filler);
    int seen = visible % kSize * 8 * sizeof(T);
    for (uint32_t* word : {&piece.bits.x, &piece.bits.y, &piece.bits.z, &piece.bits.w}) {
      *word = seen <= 0 ? fill : seen == 16 ? __byte_perm(*word, fill, 0x5410) : *word;
      seen -= 32;
    }
  }

  __device__ static uint32_t Repeat(float value) {
    if constexpr (sizeof(T) == 2) return Pack<T>(value, value);
    return __float_as_uint(value);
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
  for (int n = 0; n < kPieces * Piece<T>::kSize; ++n)
    body(n / Piece<T>::kSize, n % Piece<T>::kSize);
}

// With more registers, a multiprocessor would hold fewer rows.
template <typename T, int kPieces, bool kLog>
__global__ void __maxnreg__(56) Forward(const SoftmaxParams p) {
  const Share<T> share(p.rows);
  Piece<T> pieces[kPieces];
  share.Load(p.x.data, -kInfinity, pieces);
  float x[kPieces][Share<T>::kSize];
  ForEachElement<T, kPieces>([&](int i, int c) { x[i][c] = pieces[i][c]; });
  if (p.bias.data != nullptr) {
    const T* bias = static_cast<const T*>(p.bias.data) + share.row % p.bias_rows * p.rows.width;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Piece<T> terms = share.Load(bias - share.first, i, 0);
      share.HideRest(terms, i, 0);
      ForEachElement<T, 1>([&](int, int c) { x[i][c] += terms[c]; });
    }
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

// Of 16 bytes, or 0 if the rows do not suit these kernels.
int PiecesOfRow(const SoftmaxRows& rows, DType dtype, double scale) {
  const int64_t bytes = int64_t{rows.width} * SizeOf(dtype);
  const bool suits = rows.dense() && scale == 1 && dtype != DType::kFloat64 && bytes % 16 == 0;
  return suits ? static_cast<int>(bytes / 16) : 0;
}

template <typename Params>
void LaunchRows(void (*kernel)(Params), const Params& params, int row_threads, const Target& on) {
  const int threads =
      row_threads < 32 ? std::bit_ceil<unsigned>(row_threads) : RoundUp(row_threads, 32);
  const dim3 block(threads, std::max(1, 128 / threads));
  kernel<<<CeilDiv(params.rows.part.size(), block.y), block, 0, on.stream>>>(params);
}

template <int kPieces>
void Start(const SoftmaxParams& params, int pieces, const Target& on) {
  ForCacheType(params.x.dtype, [&]<typename T>(T) {
    LaunchRows(params.rows.log ? Forward<T, kPieces, true> : Forward<T, kPieces, false>, params,
               CeilDiv(pieces, kPieces), on);
  });
}

template <int kPieces>
void Start(const SoftmaxBackwardParams& params, int pieces, const Target& on) {
  ForCacheType(params.dtype, [&]<typename T>(T) {
    LaunchRows(params.rows.log ? Backward<T, kPieces, true> : Backward<T, kPieces, false>, params,
               CeilDiv(pieces, kPieces), on);
  });
}

}  // namespace

// The shares of a thread were chosen by measurement. The forward pass needs more in flight, since
// it reads half as much and waits at two barriers.
bool RunInRegisters(const SoftmaxParams& params, const Target& on) {
  const DType dtype = params.x.dtype;
  const int pieces = PiecesOfRow(params.rows, dtype, params.scale);
  if (pieces == 0 || pieces > 4 * kMaxThreads || params.y.dtype != dtype ||
      (params.bias.data != nullptr && params.bias.dtype != dtype)) {
    return false;
  }
  pieces <= 64 ? Start<2>(params, pieces, on) : Start<4>(params, pieces, on);
  return true;
}

bool RunInRegisters(const SoftmaxBackwardParams& params, const Target& on) {
  const int pieces = PiecesOfRow(params.rows, params.dtype, params.scale);
  if (pieces == 0 || pieces > 3 * kMaxThreads) return false;
  pieces <= kMaxThreads ? Start<1>(params, pieces, on) : Start<3>(params, pieces, on);
  return true;
}

}  // namespace winnow::cuda

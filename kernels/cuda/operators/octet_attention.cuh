// Attention on tensor cores for 8 queries that share no keys, two keys for each at a time.
//
// Row r of a matrix of keys, and column r of the queries, belong to query r. So the wanted logits
// are on the product's diagonal, and the weights that multiply the values are diagonal too. Most of
// the arithmetic is wasted, but it is still faster than reading the rows.
//
// ldmatrix reads 16 bytes of 8 unrelated rows, which would all be in the same banks. So query r
// takes the chunks of a row in an order of its own: at turn j, chunk j ^ r.
#pragma once

#include "kernels/cuda/operators/piece.cuh"

namespace winnow::cuda {

// Rows have kPanels times 128 bytes.
template <typename T, int kPanels>
class Octet {
 public:
  static constexpr int kChunks = 8 * kPanels;
  static constexpr int kRowBytes = 16 * kChunks;

  // `q` is the row of query lane / 4, or null.
  __device__ Octet(const T* q, int dim) {
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const bool present = q != nullptr && Channel(j) < dim;
      q_[j] = present ? *reinterpret_cast<const uint32_t*>(q + Channel(j)) : 0;
    }
  }

  // `row` is the key, followed by the value, of pair `lane / 8 % 2` of query `lane % 8`. It counts if
  // that lane's bit is set in `present`, and must otherwise be finite.
  __device__ void Add(const std::byte* row, unsigned present, float scale_log2) {
    const auto chunks = [&](int j) { return row + ((j + Lane() / 16) ^ Lane() % 8) * 16; };
    float products[4] = {};
#pragma unroll
    for (int j = 0; j < kChunks; j += 2) {
      Mma<T>(LoadFourMatrices(chunks(j)), {q_[j], q_[j + 1]}, products);
    }

    const int query = Lane() / 4;
    const bool odd = query % 2 == 1;
    float logits[2];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const unsigned own = Lane() % 4 == query / 2 ? 1U << (8 * pair + query) : 0;
      const float product = odd ? products[2 * pair + 1] : products[2 * pair];
      logits[pair] = (present & own) != 0 ? product * scale_log2 : -kInfinity;
    }

    // Weights may reach 2^8 before the reference moves, so it seldom does.
    const float top = fmaxf(logits[0], logits[1]);
    if (const bool moves = top > reference_ + 8; __any_sync(kWholeWarp, moves)) {
      Scale(moves ? Exp2(reference_ - top) : 1);
      if (moves) reference_ = top;
    }
    const float first = Exp2(logits[0] - reference_);
    const float second = Exp2(logits[1] - reference_);
    total_ += first + second;
    const uint32_t both = Pack<T>(first, second);
    const uint2 weights = odd ? uint2{both << 16, both & 0xFFFF0000} : uint2{both & 0xFFFF, both >> 16};
#pragma unroll
    for (int j = 0; j < kChunks; j += 2) {
      const uint4 v = LoadFourMatricesTransposed(chunks(j) + kRowBytes);
      Mma<T>({v.x, v.z, v.y, v.w}, weights, sums_[j / 2]);
    }
  }

  // `y` is the row of query lane / 4, or null.
  __device__ void Finish(T* y, int value_dim) {
    Scale(total_ == 0 ? 0 : 1 / total_);
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const float* two = &sums_[j / 2][j % 2 * 2];
      const uint32_t word = TransposeMatrix(Pack<T>(two[0], two[1]));
      if (y != nullptr && Channel(j) < value_dim) *reinterpret_cast<uint32_t*>(y + Channel(j)) = word;
    }
  }

 private:
  // The first of the two that this lane has of query lane / 4, at turn j.
  __device__ static int Channel(int j) { return (j ^ Lane() / 4) * 8 + Lane() % 4 * 2; }

  // By the factors that the diagonal's lanes give.
  __device__ void Scale(float factor) {
    const float even = __shfl_sync(kWholeWarp, factor, 9 * (Lane() % 4));
    const float odd = __shfl_sync(kWholeWarp, factor, 9 * (Lane() % 4) + 4);
    for (auto& four : sums_) four[0] *= even, four[1] *= odd, four[2] *= even, four[3] *= odd;
    total_ *= factor;
  }

  uint32_t q_[kChunks];
  float sums_[kChunks / 2][4] = {};  // Channels by queries.
  // These two count only in the diagonal's lanes.
  float reference_ = -FLT_MAX;
  float total_ = 0;
};

}  // namespace winnow::cuda

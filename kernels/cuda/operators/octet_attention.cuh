// Attention on tensor cores for 8 queries that share no keys, four keys for each at a time.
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
class EightQueries {
 public:
  static constexpr int kChunks = 8 * kPanels;
  static constexpr int kRowBytes = 16 * kChunks;

  // `q` is the row of query lane / 4, or null.
  __device__ EightQueries(const T* q, int dim) {
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const bool present = q != nullptr && Channel(j) < dim;
      q_[j] = present ? *reinterpret_cast<const uint32_t*>(q + Channel(j)) : 0;
    }
  }

  // `row` is the shared address of the key, followed by the value, of pair `lane / 8` of query
  // `lane % 8`. It counts if the lane's bit is set in `present`, and must otherwise be finite.
  __device__ void Add(uint32_t row, unsigned present, float scale_log2) {
    const auto chunk = [](uint32_t first, int j) { return (first ^ j % 8 * 16) + j / 8 * 128; };
    row += Lane() % 8 * 16;
    float products[2][4] = {};
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const uint4 k = LoadFourMatrices(chunk(row, j));
      MmaHalfDepth<T>({k.x, k.y}, q_[j], products[0]);
      MmaHalfDepth<T>({k.z, k.w}, q_[j], products[1]);
    }

    const int query = Lane() / 4;
    const bool odd = query % 2 == 1;
    const unsigned own = Lane() % 4 == query / 2 ? present >> query : 0;
    float weights[4];
    float top = -kInfinity;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float* two = &products[pair / 2][pair % 2 * 2];
      weights[pair] =
          (own & 1 << 8 * pair) != 0 ? (odd ? two[1] : two[0]) * scale_log2 : -kInfinity;
      top = fmaxf(top, weights[pair]);
    }
    // Weights may reach 2^8 before the reference moves, so it seldom does.
    if (const bool moves = top > reference_ + 8; __any_sync(kWholeWarp, moves)) {
      Scale(moves ? Exp2(reference_ - top) : 1);
      if (moves) reference_ = top;
    }
    for (float& weight : weights) total_ += weight = Exp2(weight - reference_);

    // A product takes two chunks of two pairs, so neighbouring lanes now read the same row.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t first =
          __shfl_sync(kWholeWarp, row, (Lane() & ~8) + 8 * half) ^ (Lane() & 8) * 2;
      const uint32_t both = Pack<T>(weights[half], weights[half + 2]);
      const unsigned place = odd ? 0x1044 : 0x4410;
      const uint2 diagonals = {__byte_perm(both, 0, place), __byte_perm(both >> 16, 0, place)};
#pragma unroll
      for (int j = 0; j < kChunks; j += 2) {
        Mma<T>(LoadFourMatricesTransposed(chunk(first, j) + kRowBytes), diagonals, sums_[j / 2]);
      }
    }
  }

  // `y` is the row of query lane / 4, or null.
  __device__ void Finish(T* y, int value_dim) {
    Scale(total_ == 0 ? 0 : 1 / total_);
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const float* two = &sums_[j / 2][j % 2 * 2];
      const uint32_t word = TransposeMatrix(Pack<T>(two[0], two[1]));
      if (y != nullptr && Channel(j) < value_dim)
        *reinterpret_cast<uint32_t*>(y + Channel(j)) = word;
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

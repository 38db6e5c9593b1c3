// A warp's attention over its part of what a stripe drew, and of the fixed keys. It takes 32
// keys at a time, as two *tiles* whose products are laid out as in attend_warp.cuh.
#pragma once

#include "kernels/cuda/attention/running_softmax.cuh"
#include "kernels/cuda/sampling/drawn_keys.cuh"
#include "kernels/cuda/sampling/key_weights.cuh"
#include "kernels/cuda/selection/exact_logits.cuh"

namespace winnow::cuda {

// 32 keys or values in shared memory, as they are stored, and filled up with zeros.
template <typename Element>
struct StagedRows {
  static constexpr int kRowBytes = StepShape::kMostChannels * sizeof(Element);
  static constexpr int kStride = kRowBytes + 16;  // That keeps the banks apart.
  static_assert(32 * (kStride + sizeof(float)) <= StepShape::kWarpBytes);

  std::byte* memory;

  __device__ StoredRow operator[](int row) const {
    return {memory + row * kStride, reinterpret_cast<float*>(memory + 32 * kStride) + row};
  }

  // Starts the copies. Each lane names one row.
  __device__ void Load(StoredRow own) const {
    const int offset = Lane() % 8 * 16;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::byte* from = FromLane(own.data, i, 8) + offset;
      std::byte* to = (*this)[Lane() / 8 * 8 + i].data + offset;
      for (int byte = 0; byte < kRowBytes; byte += 128) {
        CopyAsync(to + byte, from + byte, offset + byte < own.dim * int{sizeof(Element)});
      }
    }
    if (Octet<Element>::kScaled) CopyWordAsync((*this)[Lane()].scale, own.scale, true);
    CommitCopies();
  }
  __device__ static void Await() {
    AwaitCopies<0>();
    __syncwarp();
  }
};

// T is the type of q, and Element that of the pages. Element i of a lane's logits in a tile is for
// the key `Key(tile, i / 2)` and the head `ExactLogits::Column(i % 2)`.
template <typename T, typename Element>
class StripeAttention {
 public:
  // `memory` is the warp's own.
  __device__ explicit StripeAttention(std::byte* memory) : rows_{memory} {}

  // Of a stripe's *entries*, which are its drawn keys and then these fixed ones, it adds 32 from
  // `first` on. The last stands in for any missing.
  __device__ void Attend(const DrawnKeys& draw, Range fixed, int first) {
    const SampledQuery& query = draw.query;
    const Geometry& g = query.pool.geometry;
    const int count = draw.count() + fixed.size();
    const int entry = min(first + Lane(), count - 1);
    const unsigned position = entry < draw.count()
                                  ? draw.position(entry)
                                  : query.stripes.FixedKey(fixed.begin + entry - draw.count());
    const bool weighted = draw.has_bar() && entry < draw.count();
    const std::byte* sketch = query.Sketch(position / kGroupTokens);
    const StoredToken token = query.Token(static_cast<int>(position));
    rows_.Load(token.key);
    for (int byte = 0; byte < Rows::kRowBytes; byte += 128) {
      if (byte < g.value_dim * int{sizeof(Element)}) PrefetchToL2(token.value.data + byte);
    }
    // These would push the tables and the query out of the small L1 cache.
    const SketchLayout layout = g.sketch();
    const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.magnitudes_offset());
    const auto* steps =
        reinterpret_cast<const SketchLayout::Steps*>(sketch + layout.steps_offset());
    const int code = weighted ? __ldcg(codes + position % kGroupTokens) : 0;
    const float step = weighted ? __ldcg(&steps->magnitude) : 0;

    // The values arrive while the keys are weighed.
    float logits[2][4] = {};
    Multiply(query, logits);
    rows_.Load(token.value);
    float weight = 1;
    if (draw.has_bar()) {
      KeyWeights<2> weights;
      weights.Add(
          logits, [&](int i) { return Exact::Column(i) < query.heads_per_kv; },
          [&](int i) { return draw.bar(min(Exact::Column(i), query.heads_per_kv - 1)); });
      weight = weights.OfKey(Lane(), step * static_cast<float>(code));
    }
    if (weighted && query.reports_list) {
      query.weight(draw.stripe.number * query.stripes.drawn + entry) = weight;
    }
    const float bias = first + Lane() >= count ? -kInfinity : weighted ? Log(weight) : 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float own = __shfl_sync(kWholeWarp, bias, Key(n / 2, n % 2));
      for (int i = 0; i < 2; ++i) {
        float& logit = logits[n / 2][n % 2 * 2 + i];
        logit = own > -kInfinity ? logit + own : own;
      }
    }
    Rows::Await();
#pragma unroll 1
    for (int tile = 0; tile < 2; ++tile) {
      float own[4];
      for (int i = 0; i < 4; ++i) own[i] = tile == 0 ? logits[0][i] : logits[1][i];
      softmax_.Exponentiate(own);
      Accumulate(tile, own);
    }
  }

  // Writes a partial result per query head.
  __device__ void Store(const Geometry& g, int heads_per_kv, float* results) const {
    __syncwarp();
    softmax_.Store(results, heads_per_kv, g, Channel);
  }

 private:
  using Exact = ExactLogits<T>;
  using Rows = StagedRows<Element>;
  static constexpr int kValueTiles = StepShape::kMostChannels / 16;

  __device__ static int Key(int tile, int half) { return 16 * tile + Exact::Row(half); }
  // Rows r and r + 8 of the nth product are the nth channels of octets r and r + 8.
  __device__ static int Channel(int eighth) {
    return eighth % 2 * 64 + Lane() / 4 * 8 + eighth / 2;
  }

  // It waits for the keys.
  __device__ void Multiply(const SampledQuery& query, float (&logits)[2][4]) const {
    const auto* head = reinterpret_cast<const uint4*>(query.q(Lane() / 4));
    uint4 q[4];
    for (int i = 0; i < 4; ++i) {
      const int octet = Exact::LaneOctet(i);
      q[i] = 8 * octet < query.pool.geometry.head_dim ? __ldg(head + octet) : uint4{};
    }
    Rows::Await();
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const auto key = [&](int half) {
        return Octet<Element>::At(rows_[Key(n % 2, half)], Exact::LaneOctet(n / 2));
      };
      Exact::template AddProducts<Element>({key(0), key(1)}, q[n / 2], logits[n % 2]);
    }
    for (auto& tile : logits) Exact::Finish(query, tile);
  }

  // A lane takes two octets of four of the tile's values.
  __device__ void Accumulate(int tile, const float (&weights)[4]) {
    Octet<Element> values[4][2];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int key = 16 * tile + Lane() % 4 * 2 + n / 2 % 2 + n / 4 * 8;
      values[n / 2][n % 2] = Octet<Element>::At(rows_[key], Lane() / 4 + n % 2 * 8);
    }
    const uint2 p = softmax_.template AsOperand<T>(weights);
#pragma unroll
    for (int i = 0; i < kValueTiles; ++i) {
      const auto pair = [&](int key, int half) {
        return __byte_perm(values[key][half].template PairAs<T>(i / 2),
                           values[key + 1][half].template PairAs<T>(i / 2),
                           i % 2 == 0 ? 0x5410 : 0x7632);
      };
      Mma<T>({pair(0, 0), pair(0, 1), pair(2, 0), pair(2, 1)}, p, softmax_.output[i]);
    }
  }

  Rows rows_;
  RunningSoftmax<kValueTiles> softmax_;
};

}  // namespace winnow::cuda

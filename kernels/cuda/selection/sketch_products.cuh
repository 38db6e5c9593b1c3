// The products of sketches with a quartet of query heads.
//
// Stored bytes and bits go into the tensor cores as they are. Rows r and r + 8 of an mma go through
// 32 consecutive keys between them. So a lane ends up with all of those keys for head `lane % 4`,
// and sums them with no shuffles.
#pragma once

#include "kernels/cuda/selection/scoring.cuh"

namespace winnow::cuda {

inline constexpr int kLaneKeys = 4 * kSpanTokens / ScoreShape::kTeamThreads;

// A lane's part of a quartet. kSteps steps of 128 bits cover a key.
template <int kSteps>
struct LaneQuery {
  static constexpr int kByteSteps = std::min(2 * kSteps, kMaxHeadDim / 64);

  uint4 bytes[kByteSteps];
  uint2 planes[kSteps];
  float byte_step;
  float code_step;
  float code_sum;
  float soft_cap;

  __device__ void Load(const Quartet& quartet, int head_dim) {
    for (int i = 0; i < kByteSteps; ++i)
      bytes[i] = 64 * i < head_dim ? quartet.bytes[i][Lane()] : uint4{};
    for (int i = 0; i < kSteps; ++i) {
      planes[i] = {quartet.planes[i][0][Lane()], quartet.planes[i][1][Lane()]};
    }
    const HeadRecord& head = quartet.heads[Lane() % 4];
    byte_step = head.byte_step;
    code_step = head.code_step;
    code_sum = static_cast<float>(head.code_sum);
    soft_cap = head.soft_cap;
  }
};

template <int kSteps>
struct LaneSketches {
  // Magnitudes come out times this, and sums of codes times 2⁻¹⁴⁹.
  static constexpr float kMagnitudeFactor = 0x1p49F;

  const std::byte* sketch;  // Of the group that holds this lane's keys.
  SketchLayout layout;

  __device__ static unsigned first_key() {
    return threadIdx.x % ScoreShape::kTeamThreads / 4 * kLaneKeys;
  }

  // A span is its groups' sketches, one after another.
  __device__ static LaneSketches In(const std::byte* span, SketchLayout layout) {
    return {span + first_key() / kGroupTokens * layout.bytes(), layout};
  }

  // A key's logit is `base + slope * magnitude * (2 * set - code_sum)`.
  struct Line {
    float base;
    float slope;
  };
  __device__ Line LineFor(const LaneQuery<kSteps>& query) const {
    const SketchLayout::Steps steps = layout.steps(sketch);
    return {__fmul_rn(query.byte_step * steps.mean, MeanProduct(query)),
            query.code_step * steps.magnitude};
  }

  // The group's mean times the query, in their steps. Past its last channel the query is zero, so
  // any part of the mean will do.
  __device__ float MeanProduct(const LaneQuery<kSteps>& query) const {
    const auto* mean = reinterpret_cast<const uint4*>(sketch + layout.mean_offset());
    // The upper rows get the even words of the mean, and the lower rows the odd.
    int even[4] = {};
    int odd[4] = {};
#pragma unroll
    for (int i = 0; i < LaneQuery<kSteps>::kByteSteps; ++i) {
      const uint4 m = mean[min(4 * i + Lane() % 4, 2 * layout.words - 1)];
      const uint4 q = query.bytes[i];
      MmaBytes(m, {q.x, q.y}, even);
      MmaBytes(m, {q.z, q.w}, odd);
    }
    return fmaf(256, static_cast<float>(even[0] + odd[2]), static_cast<float>(even[1] + odd[3]));
  }

  // Which key of its group the lane takes as its nth.
  __device__ int KeyInGroup(int nth) const {
    return static_cast<int>(4 * Four(Shuffled(nth / 4 % 4), nth / 16)) + nth % 4;
  }

  // Calls `body(half, nth, set, magnitude)` for each of the lane's keys, where `half` says which 16
  // it is among, and `set` is the sum of the query's codes at its positive signs.
  template <int kUnroll, typename Body>
  __device__ void ForEachKey(const uint2 (&planes)[kSteps], const Body& body) const {
    // Past the last word the planes are zero, so any word will do.
    int words[kSteps];
    for (int step = 0; step < kSteps; ++step)
      words[step] = min(4 * step + Lane() % 4, layout.words - 1);
    // The shift adds nothing. With a constant here, each use would move its byte's number to a
    // register first.
    const uint32_t power = __float_as_uint(kPower) + (layout.words >> 8);
#pragma unroll kUnroll
    for (int turn = 0; turn < 4; ++turn) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Of the two parts of an address, one is the same in all lanes.
        const int own = kSteps == 1 ? turn % 2 : turn;
        const unsigned four = Four(Shuffled(own), 0);
        const int further = 4 * half + turn - own;
        const auto* magnitudes =
            reinterpret_cast<const uint32_t*>(sketch + layout.magnitudes_offset());
        const uint32_t codes = (magnitudes + four)[further];
        uint4 signs[kSteps];
        for (int step = 0; step < kSteps; ++step) {
          const uint4* first =
              reinterpret_cast<const uint4*>(sketch) + four * layout.words + words[step];
          signs[step] = first[further * layout.words];
        }
#pragma unroll
        for (int key = 0; key < 4; key += 2) {
          int low[4] = {};
          int high[4] = {};
          Count(signs, key, planes, low, high);
          const int nth = 16 * half + 4 * turn + key;
          body(half, nth, Combine(low, high), Magnitude(codes, power, key));
          body(half, nth + 1, Combine(low + 2, high + 2), Magnitude(codes, power, key + 1));
        }
      }
    }
  }

 private:
  // Which four keys of its group the lane takes.
  __device__ static unsigned Four(int turn, int half) {
    return first_key() % kGroupTokens / 4 + 4 * half + turn;
  }
  // Neighbouring rows take their turns in different orders, and so use different banks.
  __device__ int Shuffled(int turn) const {
    return turn ^ Lane() / 4 % 2 * (kSteps > 1 && layout.words % 4 == 2 ? 2 : 1);
  }

  // For two keys from `key` on, the bits that they have in common with each plane.
  __device__ static void Count(const uint4 (&signs)[kSteps], int key, const uint2 (&planes)[kSteps],
                               int (&low)[4], int (&high)[4]) {
#pragma unroll
    for (int s = 0; s < kSteps; s += 2) {
      const uint2 a = {Word(signs[s], key), Word(signs[s], key + 1)};
      if (s + 1 == kSteps) {
        MmaBits(a.x, a.y, planes[s].x, low);
        MmaBits(a.x, a.y, planes[s].y, high);
      } else {
        const uint4 both = {a.x, a.y, Word(signs[s + 1], key), Word(signs[s + 1], key + 1)};
        MmaBits(both, {planes[s].x, planes[s + 1].x}, low);
        MmaBits(both, {planes[s].y, planes[s + 1].y}, high);
      }
    }
  }

  // Conversions to float are slow, and these two need none. A small count is already a subnormal
  // float, on which arithmetic is exact and at full speed.
  __device__ static float Combine(const int* low, const int* high) {
    const float lower = fmaf(2, __int_as_float(low[1]), __int_as_float(low[0]));
    const float higher = fmaf(-2, __int_as_float(high[1]), __int_as_float(high[0]));
    return fmaf(4, higher, lower);
  }
  // And a byte can be set into the last place of a power of two.
  static constexpr float kPower = kMagnitudeFactor * 0x1p23F;
  __device__ static float Magnitude(uint32_t codes, uint32_t power, int i) {
    return __uint_as_float(__byte_perm(codes, power, 0x7650 + i)) - kPower;
  }
};

}  // namespace winnow::cuda

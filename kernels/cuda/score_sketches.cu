// Estimates the attention mass of every candidate block from its sketches.
//
// The stored sign bits go into a 1-bit mma as they are, against the four bit planes of four query
// heads. A lane ends up with one head and 32 consecutive keys, so it sums blocks with no shuffles.
#include "kernels/cuda/rotate.cuh"
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kLaneKeys = 32;
constexpr int kThreads = 4 * kSpanTokens / kLaneKeys;
constexpr int kByteLimit = 127 * 256;

// A warp per query head.
template <typename T>
__global__ void PrepareQueries(Queries queries) {
  __shared__ float x[kMaxHeadDim];
  const Geometry& g = queries.geometry;
  const Query& query = queries.data[blockIdx.y];
  PreparedQuery& prepared = Prepared(query, static_cast<int>(blockIdx.x));
  const auto channel = [&](int c) { return c < g.head_dim ? x[c] : 0; };
  const auto largest = [&] {
    float result = 0;
    for (int c = Lane(); c < g.head_dim; c += 32) result = fmaxf(result, fabsf(x[c]));
    return LaneMax(result);
  };

  const T* q = reinterpret_cast<const T*>(query.q) + size_t{blockIdx.x} * g.head_dim;
  for (int c = Lane(); c < g.head_dim; c += 32) x[c] = static_cast<float>(q[c]);
  const float byte_step = largest() / kByteLimit;
  for (int c = Lane(); c < 32 * g.sketch().words; c += 32) {
    const int code = Quantize(channel(c), byte_step, kByteLimit);
    prepared.bytes[0][c] = static_cast<int8_t>((code + 128) >> 8);
    prepared.bytes[1][c] = static_cast<int8_t>(code);
  }

  Rotate(x, g.head_dim);
  const float code_step = largest() / kQueryLimit;
  int sum = 0;
  for (int word = 0; word < RoundUp(g.sketch().words, 4); ++word) {
    const int code = Quantize(channel(32 * word + Lane()), code_step, kQueryLimit);
    sum += code;
    for (int plane = 0; plane < kQueryPlanes; ++plane) {
      const uint32_t bits = __ballot_sync(kWholeWarp, (code >> plane) & 1);
      if (Lane() == 0) prepared.planes[plane][word] = bits;
    }
  }
  sum = LaneSum(sum);
  if (Lane() == 0) {
    prepared.byte_step = byte_step;
    prepared.code_step = code_step;
    prepared.code_sum = sum;
  }
}

// The group's mean times the query, in their steps. The group's two rows take a byte plane each.
__device__ float MeanProduct(const std::byte* mean, const PreparedQuery& query, int words) {
  const int plane = Lane() / 4 % 2;
  int sum = 0;
#pragma unroll 4
  for (int i = 0; i < 2 * words; ++i) {
    const int4 m = reinterpret_cast<const int4*>(mean)[i];
    const int4 q = __ldg(reinterpret_cast<const int4*>(query.bytes[plane]) + i);
    sum = __dp4a(m.x, q.x, __dp4a(m.y, q.y, __dp4a(m.z, q.z, __dp4a(m.w, q.w, sum))));
  }
  return LaneSum<4, 8>(static_cast<float>(sum) * (plane == 0 ? 256.0F : 1.0F));
}

// For each of the lane's keys, its magnitude times the product of its signs and the query's codes.
template <int kSteps>
__device__ void SignProducts(const std::byte* span, SketchLayout layout, int first_key,
                             const uint32_t (&planes)[kSteps][2], int code_sum,
                             float (&products)[2][16]) {
  const auto* signs = reinterpret_cast<const uint32_t*>(span);
  const auto* magnitudes = reinterpret_cast<const uint4*>(span + layout.magnitudes_offset());
  const uint4 codes[2] = {magnitudes[first_key / 16], magnitudes[first_key / 16 + 1]};
#pragma unroll
  for (int first = 0; first < 16; first += 4) {
    uint4 bits[kSteps][2];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Past the last word the planes are zero, so any word will do.
      const int word = min(4 * step + Lane() % 4, layout.words - 1);
      for (int half = 0; half < 2; ++half) {
        bits[step][half] = *reinterpret_cast<const uint4*>(
            signs + layout.sign_index(first_key + 16 * half + first, word));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int low[4] = {};
      int high[4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        MmaBits(Word(bits[step][0], i), Word(bits[step][1], i), planes[step][0], low);
        MmaBits(Word(bits[step][0], i), Word(bits[step][1], i), planes[step][1], high);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int c = 2 * half;
        const int set = low[c] + 2 * low[c + 1] + 4 * high[c] - 8 * high[c + 1];
        const auto magnitude =
            static_cast<int>(__byte_perm(Word(codes[half], first / 4), 0, 0x4440 + i));
        products[half][first + i] = static_cast<float>(magnitude * (2 * set - code_sum));
      }
    }
  }
}

// The mass of 16 keys, whose logits are `base + slope * products`.
__device__ LogSum Mass(float (&products)[16], float base, float slope, float soft_cap) {
  if (soft_cap > 0) {
    for (float& x : products) x = SoftCap(base + slope * x, soft_cap);
    base = 0;
    slope = 1;
  }
  float top = products[0];
  for (const float x : products) top = fmaxf(top, x);
  const float slope2 = slope * kLog2E;
  float sum = 0;
  for (const float x : products) sum += Exp2(fmaf(slope2, x, -slope2 * top));
  return {base + slope * top, sum};
}

// kSteps mma steps of 128 bits cover a key.
template <int kSteps>
__global__ void __launch_bounds__(kThreads) ScoreSpans(ScoreWork work) {
  extern __shared__ __align__(16) std::byte span[];
  const Geometry& g = work.queries.geometry;
  const SketchLayout layout = g.sketch();
  const SpanTask task(work);
  for (int i = 16 * static_cast<int>(threadIdx.x); i < layout.bytes(); i += 16 * kThreads) {
    CopyAsync(span + i, task.data + i);
  }
  CommitCopies();

  const int heads = work.queries.group();
  const int columns = task.queries.size() * heads;
  const int row = Lane() / 4;
  const int first_key = static_cast<int>(threadIdx.x) / 4 * kLaneKeys;
  const int group = first_key / kGroupTokens;
  for (int first = 0; first < columns; first += 4) {
    const auto column = [&](int offset) { return min(first + offset, columns - 1); };
    const auto query_of = [&](int c) { return work.queries.data + task.queries.begin + c / heads; };
    const auto head_of = [&](int c) { return task.kv_head * heads + c % heads; };

    // A lane supplies two planes of one column, and receives all four planes' counts of another.
    const int given = column(row / 2);
    const PreparedQuery& source = Prepared(*query_of(given), head_of(given));
    uint32_t planes[kSteps][2];
    for (int step = 0; step < kSteps; ++step) {
      for (int i = 0; i < 2; ++i) {
        planes[step][i] = __ldg(&source.planes[2 * i + row % 2][4 * step + Lane() % 4]);
      }
    }
    const int own = column(Lane() % 4);
    const Query& query = *query_of(own);
    const PreparedQuery& prepared = Prepared(query, head_of(own));
    const float byte_step = query.scale * prepared.byte_step;
    const float code_step = query.scale * prepared.code_step;
    const int code_sum = prepared.code_sum;
    const float soft_cap = query.soft_cap;
    const Range candidates = query.scoring.candidates;
    float* masses = Masses(query.scoring, head_of(own));
    if (first == 0) {
      AwaitCopies<0>();
      __syncthreads();
    }

    const auto steps =
        reinterpret_cast<const SketchLayout::Steps*>(span + layout.steps_offset())[group];
    const float base = byte_step * steps.mean *
                       MeanProduct(span + layout.mean_offset(group), prepared, layout.words);
    float products[2][16];
    SignProducts(span, layout, first_key, planes, code_sum, products);
    LogSum mass[2];
    for (int half = 0; half < 2; ++half) {
      mass[half] = Mass(products[half], base, code_step * steps.magnitude, soft_cap);
    }

    // Longer blocks take in the other half, and then the neighbouring rows.
    if (g.block_size > 16) mass[0] = mass[0] + mass[1];
    for (int lanes = 4; lanes < g.block_size / 8; lanes *= 2) {
      mass[0] = mass[0] + LogSum{__shfl_xor_sync(kWholeWarp, mass[0].largest, lanes),
                                 __shfl_xor_sync(kWholeWarp, mass[0].sum, lanes)};
    }
    for (int half = 0; half < 2; ++half) {
      const int token = task.span * kSpanTokens + first_key + 16 * half;
      const int block = token >> g.block_shift();
      if (block * g.block_size == token && candidates.contains(block) &&
          first + Lane() % 4 == own) {
        masses[block] = mass[half].largest + __logf(mass[half].sum);
      }
    }
  }
}

}  // namespace

void ScoreSketches(const ScoreWork& work, cudaStream_t stream) {
  const Geometry& g = work.queries.geometry;
  ForCacheType(g.dtype, [&]<typename T>(T) {
    const dim3 grid(work.queries.q_heads, work.queries.count);
    PrepareQueries<T><<<grid, 32, 0, stream>>>(work.queries);
  });
  constexpr void (*kKernels[])(ScoreWork) = {ScoreSpans<1>, ScoreSpans<2>, ScoreSpans<3>,
                                             ScoreSpans<4>, ScoreSpans<5>};
  static_assert(std::size(kKernels) == CeilDiv(kMaxSignWords, 4));
  LaunchWithShared(kKernels[CeilDiv(g.sketch().words, 4) - 1], work.total_spans * g.kv_heads,
                   kThreads, g.span_bytes(), stream, work);
}

}  // namespace winnow::cuda

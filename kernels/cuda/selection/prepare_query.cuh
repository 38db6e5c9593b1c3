// Begins a scored token's record, by a block of threads for each quartet of heads. For sketches it
// rounds the queries. Scoring waits for this, so each head gets two warps: one for its bytes and
// one for its bit planes.
#pragma once

#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/cuda/selection/scoring.cuh"
#include "kernels/cuda/storage/rotate.cuh"

namespace winnow::cuda {

inline constexpr int kPreparingWarps = 8;
inline constexpr int kByteLimit = 127 * 256;

__device__ inline void RoundToBytes(const float* x, int dim, float scale, int member,
                                    Quartet& quartet) {
  const float step = StepFor(x, dim, kByteLimit);
  float squares = 0;
#pragma unroll 2
  for (int word = 0; word < 2 * CeilDiv(dim, 64); ++word) {
    const int c = 32 * word + Lane();
    const float value = c < dim ? x[c] : 0;
    const int code = Quantize(value, step, kByteLimit);
    const int swapped = (c & 0x33) | (c & 4) << 1 | (c & 8) >> 1;
    auto* high = reinterpret_cast<int8_t*>(&quartet.bytes[word / 2][8 * member]) + swapped;
    high[0] = static_cast<int8_t>((code + 128) >> 8);
    high[64] = static_cast<int8_t>(code);
    squares += value * value;
  }
  squares = LaneSum(squares);
  if (Lane() > 0) return;
  quartet.heads[member].byte_step = scale * step;
  quartet.heads[member].loudness = scale * scale * squares;
}

__device__ inline void RoundToPlanes(float* x, int dim, float scale, int member, Quartet& quartet) {
  Rotate(x, dim);
  const float step = StepFor(x, dim, kQueryLimit);
  int sum = 0;
  uint32_t planes[kQueryPlanes] = {};  // Each lane keeps one word.
  for (int first = 0; 32 * first < dim; first += 4) {
    int codes[4];
    for (int i = 0, c = 32 * first + Lane(); i < 4; ++i, c += 32) {
      codes[i] = Quantize(c < dim ? x[c] : 0, step, kQueryLimit);
      sum += codes[i];
    }
#pragma unroll
    for (int n = 0; n < 4 * kQueryPlanes; ++n) {
      const uint32_t bits = __ballot_sync(kWholeWarp, codes[n % 4] & 1 << n / 4);
      if (Lane() == first + n % 4) planes[n / 4] = bits;
    }
  }
  for (int i = 0; i < kQueryPlanes && Lane() < 4 * kMaxSignSteps; ++i) {
    quartet.planes[Lane() / 4][i / 2][8 * member + 4 * (i % 2) + Lane() % 4] = planes[i];
  }
  sum = __reduce_add_sync(kWholeWarp, sum);
  if (Lane() > 0) return;
  quartet.heads[member].code_step = scale * step;
  quartet.heads[member].code_sum = sum;
}

__device__ inline void PrepareQuartet(const Round& round, int token, int kv_head, int nth) {
  extern __shared__ __align__(16) float rows[];
  const PagedBatch& batch = round.batch;
  const Geometry& g = batch.geometry();
  const int scored = batch.work().scored;
  const QueryRun& run = WarpFind::Run(batch, &Work::scored, token);
  if (token >= scored) return;
  const TokenRecord record(round, token);
  Quartet& quartet = record.quartets(kv_head)[nth];
  const int member = Warp() % 4;
  const int q_head = QuartetHead(batch.tiling.heads_per_kv, kv_head, nth, member);
  if (g.sketched()) {
    const Operands& operands = batch.OperandsOf(run);
    const float scale = operands.scale;
    float* x = rows + Warp() * g.head_dim;
    const std::byte* q = operands.q.at(run.first_row + token - run.before.scored, q_head);
    const ChannelScales scales = operands.channel_scales.of(g, kv_head);
#pragma unroll 1
    for (int octet = Lane(); octet < g.head_dim / 8; octet += 32) {
      float divisors[8];
      float own[8];
      for (int i = 0; i < 8; ++i) divisors[i] = scales[8 * octet + i];
      WidenOctet(q, g.dtype, octet, own);
      for (int i = 0; i < 8; ++i) x[8 * octet + i] = __fdividef(own[i], divisors[i]);
    }
    __syncwarp();
    Warp() < 4 ? RoundToPlanes(x, g.head_dim, scale, member, quartet)
               : RoundToBytes(x, g.head_dim, scale, member, quartet);
  }

  // The warps that rounded to bytes have time to spare.
  if (Warp() < 4 || Lane() > 0) return;
  const ScoredQuery query = ScoredQuery::Of(batch, run, round.scratch, token);
  const bool present = 4 * nth + member < batch.tiling.heads_per_kv;
  quartet.heads[member].soft_cap = query.soft_cap;
  quartet.heads[member].arrays = {query.masses_of(q_head),
                                  record.span_masses(q_head, query.candidates),
                                  present ? query.candidates : Range{}};
  if (nth > 0 || member > 0) return;
  *record.arrivals(kv_head) = 0;
  if (kv_head == 0) record.query() = query;
}

}  // namespace winnow::cuda

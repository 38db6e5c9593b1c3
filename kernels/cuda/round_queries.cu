// Rounds queries for scoring sketches, a block per quartet of heads. Scoring waits for this, so
// each head gets two warps: one for its bytes and one for its bit planes.
#include "kernels/cuda/octet.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/rotate.cuh"
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kByteLimit = 127 * 256;

__device__ void RoundToBytes(const float* x, int dim, float scale, int member, Quartet& quartet) {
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

__device__ void RoundToPlanes(float* x, int dim, float scale, int member, Quartet& quartet) {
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

__global__ void __launch_bounds__(32 * kWarps, 6)
    RoundKernel(const __grid_constant__ Queries queries) {
  extern __shared__ __align__(16) float rows[];
  // Scoring can fetch representations while tokens are still being appended.
  ReleaseNext();
  const Geometry& g = queries.geometry;
  const Query query = queries.data[blockIdx.z];
  const Notes notes(queries, query.scoring);
  Quartet& quartet = notes.quartets(static_cast<int>(blockIdx.y))[blockIdx.x];
  const int member = Warp() % 4;
  const int q_head = QuartetHead(queries, member);
  float* x = rows + Warp() * g.head_dim;
  WidenRow(query.q, g, q_head, x);
  if (Warp() < 4) return RoundToPlanes(x, g.head_dim, query.scale, member, quartet);

  RoundToBytes(x, g.head_dim, query.scale, member, quartet);
  if (Lane() > 0) return;
  const bool present = 4 * static_cast<int>(blockIdx.x) + member < queries.group;
  quartet.heads[member].soft_cap = query.soft_cap;
  quartet.heads[member].ledger = {query.scoring.masses_of(q_head), notes.span_masses(q_head),
                                  present ? query.scoring.candidates : Range{}};
  PassOnPrevious();
}

}  // namespace

void RoundQueries(const Queries& queries, Stream stream) {
  Launch(
      RoundKernel,
      {QuartetGrid(queries), 32 * kWarps, kWarps * queries.geometry.head_dim * int{sizeof(float)}},
      stream, queries);
}

}  // namespace winnow::cuda

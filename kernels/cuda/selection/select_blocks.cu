// Turns each query head's masses into shares of its attention, sums those into scores, and fills
// the read lists with the best blocks. A block per query token, KV head and slice.
//
// Every sum runs in an order fixed by the query alone, so scores do not depend on the batch.
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/primitives/radix_select.cuh"
#include "kernels/cuda/selection/scoring.cuh"

namespace winnow::cuda {
namespace {

// The log of each voter's whole mass, a warp at a time.
__device__ void SumMasses(const Geometry& g, const TokenRecord& record, Range candidates,
                          Range voters, float* totals) {
  const Range spans = g.SpansOf(candidates);
  for (int head = voters.begin + Warp(); head < voters.end; head += Threads() / 32) {
    HeadRecord& own = record.head(head);
    const float always = Lane() == 0 ? own.always : -kInfinity;
    const float* masses = record.span_masses(head, candidates);
    LogSum total;
#pragma unroll 1
    for (int first = spans.begin + Lane(); first < spans.end; first += 32 * 8) {
      float batch[8];
      LogSum part;
      for (int i = 0; i < 8; ++i) {
        batch[i] = first + 32 * i < spans.end ? masses[first + 32 * i] : -kInfinity;
        part.largest = fmaxf(part.largest, batch[i]);
      }
      for (const float mass : batch) part.sum += Exp(mass - part.largest);
      total = total + part;
    }
    total.Add(always);
    total = total.OverLanes();
    if (Lane() == 0) own.total = totals[head - voters.begin] = total.value();
  }
}

// The masses that make a KV head's scores, from some block on.
struct Votes {
  const float4* masses;
  int stride;  // In fours.
  int voters;
  const float* totals;

  __device__ float4 Mean(int four) const {
    float4 sum = {};
#pragma unroll 1
    for (int voter = 0; voter < voters; ++voter) {
      const float4 m = masses[int64_t{voter} * stride + four];
      sum = {sum.x + m.x, sum.y + m.y, sum.z + m.z, sum.w + m.w};
    }
    const float share = __fdividef(1, static_cast<float>(voters));
    return {share * sum.x, share * sum.y, share * sum.z, share * sum.w};
  }

  __device__ float4 LogOfShares(int four) const {
    float4 sum = {};
    const float4* next = masses + four;
#pragma unroll 1
    for (int first = 0; first < voters; first += 4) {
      float4 batch[4];
      for (int i = 0; i < 4; ++i) {
        batch[i] = *next;
        if (first + i + 1 < voters) next += stride;
      }
      for (int i = 0; i < 4; ++i) {
        const float4 m = batch[i];
        const float total = totals[first + i];
        sum = {sum.x + Exp(m.x - total), sum.y + Exp(m.y - total), sum.z + Exp(m.z - total),
               sum.w + Exp(m.w - total)};
      }
    }
    return {Log(sum.x), Log(sum.y), Log(sum.z), Log(sum.w)};
  }

  // The same for one block, whose shares may be too small for a float.
  static constexpr float kSmall = -70;
  __device__ float LogOfSmallShares(int block) const {
    LogSum shares;
#pragma unroll 1
    for (int i = 0; i < voters; ++i) {
      shares.Add(reinterpret_cast<const float*>(masses + int64_t{i} * stride)[block] - totals[i]);
    }
    return shares.value();
  }
};

// Ranks the scores of these blocks, and stores them if `scores` is not null.
__device__ void Score(const Votes& votes, bool by_mean, Range blocks, Range candidates,
                      Four<uint32_t>* fours, float* scores) {
#pragma unroll 1
  for (int four = Thread(); 4 * four < blocks.size(); four += Threads()) {
    // The masses of blocks that are not candidates are never written, and go unused.
    const float4 all = by_mean ? votes.Mean(four) : votes.LogOfShares(four);
    float own[] = {all.x, all.y, all.z, all.w};
    const int first = blocks.begin + 4 * four;
    for (int i = 0; i < 4; ++i) own[i] = candidates.contains(first + i) ? own[i] : kInfinity;
    if (!by_mean && fminf(fminf(own[0], own[1]), fminf(own[2], own[3])) < Votes::kSmall) {
      for (int i = 0; i < 4; ++i) {
        if (own[i] < Votes::kSmall) own[i] = votes.LogOfSmallShares(4 * four + i);
      }
    }
    Four<uint32_t> ranked;
    for (int i = 0; i < 4; ++i) ranked.ranks[i] = first + i < blocks.end ? RankOf(own[i]) : 0;
    fours[four] = ranked;
    if (scores == nullptr) continue;
    for (int i = 0; i < 4; ++i) {
      if (first + i < blocks.end) scores[first + i] = own[i];
    }
  }
}

__global__ void __launch_bounds__(SelectShape::kMaxThreads)
    SelectKernel(const __grid_constant__ Round round, int slice_length) {
  extern __shared__ Four<uint32_t> fours[];
  __shared__ __align__(16) float totals[kMaxQueryHeads + 3];
  const PagedBatch& batch = round.batch;
  if (TokenOfBlock(round) >= batch.work().scored) return PassOnPrevious();
  const Geometry& g = batch.geometry();
  const TokenRecord record(round, TokenOfBlock(round));
  const ScoredQuery query = record.query();
  const int kv_head = static_cast<int>(blockIdx.y);
  int* survivors = record.survivors(kv_head);
  const Slice<uint32_t> slice = {static_cast<int>(blockIdx.x), slice_length,
                                 reinterpret_cast<uint32_t*>(survivors),
                                 survivors + query.padded_blocks(), record.arrivals(kv_head)};
  const int row = query.blocks.size();
  const int begin = query.blocks.begin + slice.begin();
  const Range blocks = {begin, begin + slice.size(row)};
  if (blocks.size() <= 0) return PassOnPrevious();
#pragma unroll 1
  for (int block = begin + 32 * Thread(); block < blocks.end; block += 32 * Threads()) {
    PrefetchToL2(query.tables.kv + batch.pool.TableIndex(block * g.block_size));
  }
  const Range voters = query.Voters(kv_head, batch.tiling.heads_per_kv, batch.q_heads());
  const bool by_mean = g.representation == Representation::kMean;
  const Votes votes = {reinterpret_cast<const float4*>(query.masses_of(voters.begin) + begin),
                       query.padded_blocks() / 4, voters.size(), totals};
  // Voters come in fours, and those that only fill one up add nothing.
  if (Thread() < 3) totals[voters.size() + Thread()] = kInfinity;
  FollowPrevious();

  if (!by_mean) SumMasses(g, record, query.candidates, voters, totals);
  __syncthreads();
  Score(votes, by_mean, blocks, query.candidates, fours,
        query.keeps_scores ? query.scores_of(kv_head) : nullptr);

  const ReadLists list = query.list_of(kv_head);
  if (query.count == 0 || !ChooseAcrossSlices(slice, fours, row, query.count, list.indices)) return;
#pragma unroll 1
  for (int slot = Thread(); slot < query.count; slot += Threads()) {
    const int block = list.indices[slot] += query.blocks.begin;
    list.pages[slot] = batch.pool.PageOf(query.tables, block * g.block_size);
  }
}

}  // namespace

void SelectBlocks(const Round& round, const SelectShape& shape, Stream stream) {
  const dim3 blocks(shape.slices, round.batch.geometry().kv_heads, round.scratch.tokens.size());
  Launch(SelectKernel, {blocks, shape.threads, shape.slice * int{sizeof(uint32_t)}}, stream, round,
         shape.slice);
}

}  // namespace winnow::cuda

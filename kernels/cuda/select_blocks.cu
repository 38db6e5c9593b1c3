// Turns each query head's masses into shares of its attention, sums those into scores, and fills
// the read lists with the best blocks. A block per query token, KV head and slice.
//
// Every sum runs in an order fixed by the query alone, so scores do not depend on the batch.
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

// The log of each voter's whole mass, a warp at a time.
__device__ void SumMasses(const Notes& notes, Range voters, float* totals) {
  const Range spans = notes.spans();
  for (int head = voters.begin + Warp(); head < voters.end; head += Threads() / 32) {
    HeadNotes& own = notes.head(head);
    const float always = Lane() == 0 ? own.always : -kInfinity;
    const float* masses = notes.span_masses(head);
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
    SelectKernel(const __grid_constant__ SelectWork work) {
  extern __shared__ Four<uint32_t> fours[];
  __shared__ __align__(16) float totals[kMaxQueryHeads + 3];
  const Geometry& g = work.queries.geometry;
  const Query query = work.queries.data[blockIdx.z];
  const Scoring& scoring = query.scoring;
  const Notes notes(work.queries, scoring);
  const int kv_head = static_cast<int>(blockIdx.y);
  int* survivors = notes.survivors(kv_head);
  const Slice<uint32_t> slice = {
      static_cast<int>(blockIdx.x), work.shape.slice, reinterpret_cast<uint32_t*>(survivors),
      survivors + scoring.padded_blocks(), work.arrivals + blockIdx.z * gridDim.y + kv_head};
  const int row = scoring.blocks.size();
  const int begin = scoring.blocks.begin + slice.begin();
  const Range blocks = {begin, begin + slice.size(row)};
#pragma unroll 1
  for (int block = begin + 4 * Thread(); block < blocks.end; block += 4 * Threads()) {
    PrefetchToL2(static_cast<const void*>(query.pages + block));
  }
  const Range voters = scoring.voters(kv_head, work.queries.group, work.queries.q_heads);
  const bool by_mean = g.representation == Representation::kMean;
  const Votes votes = {reinterpret_cast<const float4*>(scoring.masses_of(voters.begin) + begin),
                       scoring.padded_blocks() / 4, voters.size(), totals};
  // Voters come in fours, and those that only fill one up add nothing.
  if (Thread() < 3) totals[voters.size() + Thread()] = kInfinity;
  FollowPrevious();
  if (blocks.size() <= 0) return;

  if (!by_mean) SumMasses(notes, voters, totals);
  __syncthreads();
  const bool scores_wanted = query.output == nullptr || query.weighed();
  Score(votes, by_mean, blocks, scoring.candidates, fours,
        scores_wanted ? scoring.scores_of(kv_head) : nullptr);

  const int k = query.list.width;
  int* indices = query.list.indices_of(kv_head);
  if (k == 0 || !ChooseAcrossSlices(slice, fours, row, k, indices)) return;
  Address* addresses = query.list.addresses_of(kv_head);
  const Address* pages = query.pages;
#pragma unroll 1
  for (int slot = Thread(); slot < k; slot += Threads()) {
    const int block = indices[slot] += begin - slice.begin();
    addresses[slot] = pages[block] + g.head_offset(kv_head);
  }
}

}  // namespace

void SelectBlocks(const SelectWork& work, Stream stream) {
  const dim3 blocks(work.shape.slices, work.queries.geometry.kv_heads, work.queries.count);
  Launch(SelectKernel, {blocks, work.shape.threads, work.shape.slice * int{sizeof(uint32_t)}},
         stream, work);
}

}  // namespace winnow::cuda

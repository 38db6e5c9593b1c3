// Estimates the mass that selections skip, and shortens those that have more than enough. A block
// per query token and KV head. See docs/selection.md.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/selection/scoring.cuh"
#include "kernels/selection/rank.h"
#include "kernels/selection/weigh.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

// One query head, held against this block's read list.
class Head {
 public:
  __device__ Head(const Round& round, const ScoredQuery& query, int q_head)
      : pool_(round.batch.pool),
        query_(query),
        record_(TokenRecord(round, TokenOfBlock(round)).head(q_head)),
        q_head_(q_head),
        kv_head_(q_head / round.batch.tiling.heads_per_kv) {}

  // By the whole block. Only thread 0 gets the answer.
  __device__ Balance Weigh() const {
    using Reduce = cub::BlockReduce<float, kThreads>;
    __shared__ Reduce::TempStorage storage;
    float own = 0;
#pragma unroll 4
    for (int block = record_.arrays.candidates.begin + Thread();
         block < record_.arrays.candidates.end; block += kThreads) {
      own += WeightOf(block).if_skipped;
    }
    const float candidates = Reduce(storage).Sum(own);
    __syncthreads();
    const float sink = query_.sink_logits == nullptr ? -kInfinity : query_.sink_logits[q_head_];
    return {expf(record_.always - record_.total) + expf(sink - record_.total), candidates};
  }

  // The rest is by one warp. This is the highest rank that the list could stop at, or 0 if this
  // head wants all of it.
  __device__ uint32_t LeastRankNeeded(Balance balance) const {
    // A list of the default length stays in registers.
    constexpr int kHeld = 4;
    Entry held[kHeld];
    for (int i = 0; i < kHeld; ++i) held[i] = EntryAt(32 * i + Lane());
    uint32_t rank = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
      Weight sum;
      for (const Entry& entry : held) sum = sum + entry.From(rank | bit);
      if (balance.Suffices(Chosen(rank | bit, 32 * kHeld, sum), query_.enough)) rank |= bit;
    }
    return rank;
  }

  __device__ float LogSkipped(Balance balance) const {
    return record_.total + logf(balance.skipped(Chosen(0, 0, {})));
  }

 private:
  struct Entry {
    uint32_t rank = 0;
    Weight weight;

    __device__ Weight From(uint32_t least) const { return rank >= least ? weight : Weight{}; }
  };

  __device__ Weight WeightOf(int block) const {
    return Weight::Of(
        record_.arrays.masses[block] - record_.total,
        record_.loudness * MeanSquareMagnitude(pool_, query_.tables, kv_head_, block));
  }

  __device__ Entry EntryAt(int slot) const {
    const int list = static_cast<int>(blockIdx.x);
    const int block = slot < query_.count ? query_.list_of(list).indices[slot] : -1;
    if (!record_.arrays.candidates.contains(block)) return {};
    return {RankOf(query_.scores_of(list)[block]), WeightOf(block)};
  }

  // The list's candidates of at least this rank, given each lane's sum before `first_slot`.
  __device__ Weight Chosen(uint32_t least, int first_slot, Weight sum) const {
    for (int slot = first_slot + Lane(); slot < query_.count; slot += 32) {
      sum = sum + EntryAt(slot).From(least);
    }
    return {LaneSum(sum.if_skipped), LaneSum(sum.if_read)};
  }

  const PagePool& pool_;
  const ScoredQuery& query_;
  HeadRecord record_;
  int q_head_;
  int kv_head_;
};

// Closes up the list without its candidates below this rank.
__device__ void Trim(const ScoredQuery& query, int kv_head, uint32_t least) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const ReadLists list = query.list_of(kv_head);
  int kept = 0;
  for (int first = 0; first < query.count; first += kThreads) {
    const int slot = min(first + Thread(), query.count - 1);
    const int block = list.indices[slot];
    const int page = list.pages[slot];
    const bool keep = slot == first + Thread() && RankOf(query.scores_of(kv_head)[block]) >= least;
    int before = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(keep, before, total);
    if (keep) {
      list.indices[kept + before] = block;
      list.pages[kept + before] = page;
    }
    kept += total;
    __syncthreads();
  }
  for (int slot = kept + Thread(); slot < query.count; slot += kThreads) list.indices[slot] = -1;
  if (Thread() == 0 && query.dropped != nullptr) query.dropped[kv_head] = query.count - kept;
}

__global__ void __launch_bounds__(kThreads) WeighKernel(const __grid_constant__ Round round) {
  __shared__ Balance balances[kMaxQueryHeads];
  __shared__ uint32_t least;
  if (TokenOfBlock(round) >= round.batch.work().scored) return PassOnPrevious();
  const ScoredQuery query = TokenRecord(round, TokenOfBlock(round)).query();
  FollowPrevious();
  if (!query.weighed) return;
  const int heads_per_kv = round.batch.tiling.heads_per_kv;
  const int kv_head = static_cast<int>(blockIdx.x);
  const Range own = {kv_head * heads_per_kv, (kv_head + 1) * heads_per_kv};
  const bool trims = query.enough > 0;
  const Range heads = trims ? query.Voters(kv_head, heads_per_kv, round.batch.q_heads()) : own;

  for (int head = heads.begin; head < heads.end; ++head) {
    const Balance balance = Head(round, query, head).Weigh();
    if (Thread() == 0) balances[head] = balance;
  }
  // The blocks that are always read score +inf, and so always stay.
  if (Thread() == 0) least = RankOf(kInfinity);
  __syncthreads();

  if (trims) {
    for (int head = heads.begin + Warp(); head < heads.end; head += kWarps) {
      const uint32_t rank = Head(round, query, head).LeastRankNeeded(balances[head]);
      if (Lane() == 0) atomicMin(&least, rank);
    }
    __syncthreads();
    Trim(query, kv_head, least);
    __syncthreads();
  }
  if (query.skipped == nullptr) return;
  for (int head = own.begin + Warp(); head < own.end; head += kWarps) {
    const float skipped = Head(round, query, head).LogSkipped(balances[head]);
    if (Lane() == 0) query.skipped[head] = skipped;
  }
}

}  // namespace

void Weigh(const Round& round, Stream stream) {
  const dim3 blocks(round.batch.geometry().kv_heads, 1, round.scratch.tokens.size());
  Launch(WeighKernel, {blocks, kThreads}, stream, round);
}

}  // namespace winnow::cuda

// Estimates the mass that selections skip, and shortens those that have more than enough. A block
// per query token and KV head. See docs/selection.md.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/scoring.cuh"
#include "kernels/rank.h"
#include "kernels/weigh.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

// One query head, held against this block's read list.
class Head {
 public:
  __device__ Head(const Queries& queries, const Query& query, int q_head)
      : g_(queries.geometry),
        query_(query),
        notes_(Notes(queries, query.scoring).head(q_head)),
        q_head_(q_head),
        kv_head_(q_head / queries.group) {}

  // By the whole block. Only thread 0 gets the answer.
  __device__ Balance Weigh() const {
    using Reduce = cub::BlockReduce<float, kThreads>;
    __shared__ Reduce::TempStorage storage;
    float own = 0;
#pragma unroll 4
    for (int block = notes_.ledger.candidates.begin + Thread();
         block < notes_.ledger.candidates.end; block += kThreads) {
      own += WeightOf(block).if_skipped;
    }
    const float candidates = Reduce(storage).Sum(own);
    __syncthreads();
    const float sink = query_.sink_logits == nullptr ? -kInfinity : query_.sink_logits[q_head_];
    return {expf(notes_.always - notes_.total) + expf(sink - notes_.total), candidates};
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
      if (balance.Suffices(Chosen(rank | bit, 32 * kHeld, sum), query_.weighing.enough))
        rank |= bit;
    }
    return rank;
  }

  __device__ float LogSkipped(Balance balance) const {
    return notes_.total + logf(balance.skipped(Chosen(0, 0, {})));
  }

 private:
  struct Entry {
    uint32_t rank = 0;
    Weight weight;

    __device__ Weight From(uint32_t least) const { return rank >= least ? weight : Weight{}; }
  };

  __device__ Weight WeightOf(int block) const {
    return Weight::Of(notes_.ledger.masses[block] - notes_.total,
                      notes_.loudness * MeanSquareMagnitude(g_, query_, kv_head_, block));
  }

  __device__ Entry EntryAt(int slot) const {
    const int list = static_cast<int>(blockIdx.x);
    const int block = slot < query_.list.width ? query_.list.indices_of(list)[slot] : -1;
    if (!notes_.ledger.candidates.contains(block)) return {};
    return {RankOf(query_.scoring.scores_of(list)[block]), WeightOf(block)};
  }

  // The list's candidates of at least this rank, given each lane's sum before `first_slot`.
  __device__ Weight Chosen(uint32_t least, int first_slot, Weight sum) const {
    for (int slot = first_slot + Lane(); slot < query_.list.width; slot += 32) {
      sum = sum + EntryAt(slot).From(least);
    }
    return {LaneSum(sum.if_skipped), LaneSum(sum.if_read)};
  }

  const Geometry& g_;
  const Query& query_;
  HeadNotes notes_;
  int q_head_;
  int kv_head_;
};

// Closes up the list without its candidates below this rank.
__device__ void Trim(const Query& query, int kv_head, uint32_t least) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int* indices = query.list.indices_of(kv_head);
  Address* addresses = query.list.addresses_of(kv_head);
  int kept = 0;
  for (int first = 0; first < query.list.width; first += kThreads) {
    const int slot = min(first + Thread(), query.list.width - 1);
    const int block = indices[slot];
    Address address = addresses[slot];
    const bool keep =
        slot == first + Thread() && RankOf(query.scoring.scores_of(kv_head)[block]) >= least;
    int before = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(keep, before, total);
    if (keep) {
      indices[kept + before] = block;
      addresses[kept + before] = address;
    }
    kept += total;
    __syncthreads();
  }
  for (int slot = kept + Thread(); slot < query.list.width; slot += kThreads) indices[slot] = -1;
  if (Thread() == 0) query.weighing.dropped[kv_head] = query.list.width - kept;
}

__global__ void __launch_bounds__(kThreads) WeighKernel(const __grid_constant__ Queries queries) {
  __shared__ Balance balances[kMaxQueryHeads];
  __shared__ uint32_t least;
  const Query query = queries.data[blockIdx.y];
  FollowPrevious();
  if (!query.weighed()) return;
  const int kv_head = static_cast<int>(blockIdx.x);
  const Range own = {kv_head * queries.group, (kv_head + 1) * queries.group};
  const bool trims = query.weighing.enough > 0;
  const Range heads = trims ? query.scoring.voters(kv_head, queries.group, queries.q_heads) : own;

  for (int head = heads.begin; head < heads.end; ++head) {
    const Balance balance = Head(queries, query, head).Weigh();
    if (Thread() == 0) balances[head] = balance;
  }
  // The blocks that are always read score +inf, and so always stay.
  if (Thread() == 0) least = RankOf(kInfinity);
  __syncthreads();

  if (trims) {
    for (int head = heads.begin + Warp(); head < heads.end; head += kWarps) {
      const uint32_t rank = Head(queries, query, head).LeastRankNeeded(balances[head]);
      if (Lane() == 0) atomicMin(&least, rank);
    }
    __syncthreads();
    Trim(query, kv_head, least);
    __syncthreads();
  }
  for (int head = own.begin + Warp(); head < own.end; head += kWarps) {
    const float skipped = Head(queries, query, head).LogSkipped(balances[head]);
    if (Lane() == 0) query.weighing.skipped[head] = skipped;
  }
}

}  // namespace

void Weigh(const Queries& queries, Stream stream) {
  Launch(WeighKernel, {dim3(queries.geometry.kv_heads, queries.count), kThreads}, stream, queries);
}

}  // namespace winnow::cuda

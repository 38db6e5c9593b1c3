// Estimates the mass that selections skip, and shortens those that have more than enough.
#include "kernels/selection/weigh.h"

#include <array>
#include <span>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/rows.h"
#include "kernels/selection/rank.h"

namespace winnow::cpu {
namespace {

// One query head, held against one KV head's read list.
class Head {
 public:
  Head(const PagedBatch& batch, const ScoredQuery& query, int q_head, int list)
      : pool_(batch.pool),
        query_(query),
        q_head_(q_head),
        kv_head_(q_head / batch.tiling.heads_per_kv),
        list_(list) {
    const Geometry& g = batch.geometry();
    Channels q;
    Widen(query.q_of(q_head), g.head_dim, g.dtype, q.data());
    const ChannelScales scales = query.channel_scales.of(g, kv_head_);
    for (int c = 0; c < g.head_dim; ++c) q[c] /= scales[c];
    loudness_ = query.scale * query.scale * Dot(q.data(), q.data(), g.head_dim);
  }

  Balance Weigh() const {
    float certain = 0;
    if (query_.sink_logits != nullptr) {
      certain = std::exp(query_.sink_logits[q_head_] - TotalMass(query_, q_head_));
    }
    double candidates = 0;
    for (int block = query_.blocks.begin; block < query_.blocks.end; ++block) {
      if (query_.candidates.contains(block)) {
        candidates += WeightOf(block).if_skipped;
      } else {
        certain += std::exp(LogShare(block));
      }
    }
    return {certain, static_cast<float>(candidates)};
  }

  // The highest rank that the list could stop at, or 0 if this head wants all of it.
  uint32_t LeastRankNeeded(Balance balance) const {
    uint32_t rank = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
      if (balance.Suffices(Chosen(rank | bit), query_.enough)) rank |= bit;
    }
    return rank;
  }

  float LogSkipped(Balance balance) const {
    return TotalMass(query_, q_head_) + std::log(balance.skipped(Chosen(0)));
  }

 private:
  float LogShare(int block) const { return query_.masses_of(q_head_)[block]; }

  Weight WeightOf(int block) const {
    return Weight::Of(LogShare(block),
                      loudness_ * MeanSquareMagnitude(pool_, query_.tables, kv_head_, block));
  }

  // The list's candidates of at least this rank.
  Weight Chosen(uint32_t least) const {
    Weight sum;
    for (const int block : std::span(query_.list_of(list_).indices, query_.count)) {
      if (query_.candidates.contains(block) && RankOf(query_.scores_of(list_)[block]) >= least) {
        sum = sum + WeightOf(block);
      }
    }
    return sum;
  }

  const PagePool& pool_;
  const ScoredQuery& query_;
  int q_head_;
  int kv_head_;
  int list_;
  float loudness_;
};

// Closes up the list without its candidates below this rank.
void Trim(const ScoredQuery& query, int kv_head, uint32_t least) {
  const ReadLists list = query.list_of(kv_head);
  int kept = 0;
  for (int slot = 0; slot < query.count; ++slot) {
    const int block = list.indices[slot];
    if (query.candidates.contains(block) && RankOf(query.scores_of(kv_head)[block]) < least) {
      continue;
    }
    list.indices[kept] = block;
    list.pages[kept++] = list.pages[slot];
  }
  std::fill(list.indices + kept, list.indices + query.count, -1);
  if (query.dropped != nullptr) query.dropped[kv_head] = query.count - kept;
}

void WeighList(const PagedBatch& batch, const ScoredQuery& query, int kv_head) {
  const int heads_per_kv = batch.tiling.heads_per_kv;
  const Range own = {kv_head * heads_per_kv, (kv_head + 1) * heads_per_kv};
  const bool trims = query.enough > 0;
  const Range heads = trims ? query.Voters(kv_head, heads_per_kv, batch.q_heads()) : own;

  std::array<Balance, kMaxQueryHeads> balances;
  uint32_t least = UINT32_MAX;
  for (int i = heads.begin; i < heads.end; ++i) {
    const Head head(batch, query, i, kv_head);
    balances[i] = head.Weigh();
    if (trims) least = std::min(least, head.LeastRankNeeded(balances[i]));
  }
  if (trims) Trim(query, kv_head, least);
  for (int i = own.begin; i < own.end && query.skipped != nullptr; ++i) {
    query.skipped[i] = Head(batch, query, i, kv_head).LogSkipped(balances[i]);
  }
}

}  // namespace

void Weigh(const PagedBatch& batch, std::span<const ScoredQuery> queries) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (const ScoredQuery& query : queries) {
    for (int kv_head = 0; kv_head < batch.geometry().kv_heads; ++kv_head) {
      if (query.weighed) WeighList(batch, query, kv_head);
    }
  }
}

}  // namespace winnow::cpu

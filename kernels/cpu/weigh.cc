// Estimates the mass that selections skip, and shortens those that have more than enough.
#include "kernels/weigh.h"

#include <array>
#include <span>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd.h"
#include "kernels/rank.h"

namespace winnow::cpu {
namespace {

// One query head, held against one KV head's read list.
class Head {
 public:
  Head(const StepParams& params, const Query& query, int q_head, int list)
      : g_(params.geometry),
        query_(query),
        q_head_(q_head),
        kv_head_(q_head / (params.q_heads / g_.kv_heads)),
        list_(list) {
    std::array<float, kMaxHeadDim> q;
    Widen(query.q + int64_t{q_head} * g_.key_bytes(), g_.head_dim, g_.dtype, q.data());
    loudness_ = query.scale * query.scale * Dot(q.data(), q.data(), g_.head_dim);
  }

  Balance Weigh() const {
    const Scoring& scoring = query_.scoring;
    float certain = 0;
    if (query_.sink_logits != nullptr) {
      certain = std::exp(query_.sink_logits[q_head_] - TotalMass(scoring, q_head_));
    }
    double candidates = 0;
    for (int block = scoring.blocks.begin; block < scoring.blocks.end; ++block) {
      if (scoring.candidates.contains(block)) {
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
      if (balance.Suffices(Chosen(rank | bit), query_.weighing.enough)) rank |= bit;
    }
    return rank;
  }

  float LogSkipped(Balance balance) const {
    return TotalMass(query_.scoring, q_head_) + std::log(balance.skipped(Chosen(0)));
  }

 private:
  float LogShare(int block) const { return query_.scoring.masses_of(q_head_)[block]; }

  Weight WeightOf(int block) const {
    return Weight::Of(LogShare(block),
                      loudness_ * MeanSquareMagnitude(g_, query_, kv_head_, block));
  }

  // The list's candidates of at least this rank.
  Weight Chosen(uint32_t least) const {
    const Scoring& scoring = query_.scoring;
    Weight sum;
    for (const int block : std::span(query_.list.indices_of(list_), query_.list.width)) {
      if (scoring.candidates.contains(block) && RankOf(scoring.scores_of(list_)[block]) >= least) {
        sum = sum + WeightOf(block);
      }
    }
    return sum;
  }

  const Geometry& g_;
  const Query& query_;
  int q_head_;
  int kv_head_;
  int list_;
  float loudness_;
};

// Closes up the list without its candidates below this rank.
void Trim(const Query& query, int kv_head, uint32_t least) {
  const Scoring& scoring = query.scoring;
  const std::span indices(query.list.indices_of(kv_head), query.list.width);
  Address* addresses = query.list.addresses_of(kv_head);
  int kept = 0;
  for (int slot = 0; slot < query.list.width; ++slot) {
    const int block = indices[slot];
    if (scoring.candidates.contains(block) && RankOf(scoring.scores_of(kv_head)[block]) < least)
      continue;
    indices[kept] = block;
    addresses[kept++] = addresses[slot];
  }
  std::ranges::fill(indices.subspan(kept), -1);
  query.weighing.dropped[kv_head] = query.list.width - kept;
}

void WeighList(const StepParams& params, const Query& query, int kv_head) {
  const int group = params.q_heads / params.geometry.kv_heads;
  const Range own = {kv_head * group, (kv_head + 1) * group};
  const bool trims = query.weighing.enough > 0;
  const Range heads = trims ? query.scoring.voters(kv_head, group, params.q_heads) : own;

  std::array<Balance, kMaxQueryHeads> balances;
  uint32_t least = UINT32_MAX;
  for (int i = heads.begin; i < heads.end; ++i) {
    const Head head(params, query, i, kv_head);
    balances[i] = head.Weigh();
    if (trims) least = std::min(least, head.LeastRankNeeded(balances[i]));
  }
  if (trims) Trim(query, kv_head, least);
  for (int i = own.begin; i < own.end; ++i) {
    query.weighing.skipped[i] = Head(params, query, i, kv_head).LogSkipped(balances[i]);
  }
}

}  // namespace

void Weigh(const StepParams& params) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (const Query& query : params.queries) {
    for (int kv_head = 0; kv_head < params.geometry.kv_heads; ++kv_head) {
      if (query.weighed()) WeighList(params, query, kv_head);
    }
  }
}

}  // namespace winnow::cpu

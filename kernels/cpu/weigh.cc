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

    if (query.sink_logits != nullptr) {
      balance_.certain = std::exp(query.sink_logits[q_head] - TotalMass(query.scoring, q_head));
    }
    double candidates = 0;
    for (int block = query.scoring.blocks.begin; block < query.scoring.blocks.end; ++block) {
      if (query.scoring.candidates.contains(block)) {
        candidates += WeightOf(block).if_skipped;
      } else {
        balance_.certain += std::exp(LogShare(block));
      }
    }
    balance_.candidates = static_cast<float>(candidates);
  }

  // The highest rank that the list could stop at, or 0 if this head wants all of it.
  uint32_t LeastRankNeeded() const {
    uint32_t rank = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
      if (balance_.Suffices(Chosen(rank | bit), query_.weighing.enough)) rank |= bit;
    }
    return rank;
  }

  float LogSkipped() const {
    return TotalMass(query_.scoring, q_head_) + std::log(balance_.skipped(Chosen(0)));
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
  Balance balance_{};
};

void Trim(const StepParams& params, const Query& query, int kv_head) {
  const Scoring& scoring = query.scoring;
  const Range voters =
      scoring.voters(kv_head, params.q_heads / params.geometry.kv_heads, params.q_heads);
  uint32_t least = UINT32_MAX;
  for (int head = voters.begin; head < voters.end; ++head) {
    least = std::min(least, Head(params, query, head, kv_head).LeastRankNeeded());
  }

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

}  // namespace

void Weigh(const StepParams& params) {
  const int group = params.q_heads / params.geometry.kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (size_t i = 0; i < params.queries.size(); ++i) {
    for (int kv_head = 0; kv_head < params.geometry.kv_heads; ++kv_head) {
      const Query& query = params.queries[i];
      if (!query.weighed()) continue;
      if (query.weighing.enough > 0) Trim(params, query, kv_head);
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        query.weighing.skipped[head] = Head(params, query, head, kv_head).LogSkipped();
      }
    }
  }
}

}  // namespace winnow::cpu

// Estimates each block's attention mass per query head, and combines the heads into scores.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/element.h"
#include "kernels/cpu/selection/estimate.h"

namespace winnow::cpu {
namespace {

// One head of one query token.
class QueryHead {
 public:
  QueryHead(const PagedBatch& batch, const ScoredQuery& query, int q_head)
      : g_(batch.geometry()),
        pool_(batch.pool),
        query_(query),
        logit_{query.scale, query.soft_cap},
        q_head_(q_head),
        kv_head_(q_head / batch.tiling.heads_per_kv),
        masses_(query.masses_of(q_head)) {
    Widen(query.q_of(q_head), g_.head_dim, g_.dtype, q_.data());
  }

  // Leaves the log of each block's share of this head's attention. For `mean`, just its logit.
  void Estimate() {
    const Range blocks = query_.blocks;
    const Range candidates = query_.candidates;
    g_.sketched() ? EstimateFromSketches(candidates) : EstimateFromSummaries(candidates);
    if (g_.representation == Representation::kMean) return;
    Measure({blocks.begin, candidates.begin});
    Measure({candidates.end, blocks.end});
    const float total = TotalMass(query_, q_head_) =
        MassOf(masses_ + blocks.begin, blocks.size()).log();
    for (int block = blocks.begin; block < blocks.end; ++block) masses_[block] -= total;
  }

 private:
  // The exact mass of blocks that are read anyway.
  void Measure(Range blocks) {
    std::array<float, kMaxBlockSize> logits;
    Channels key;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      int count = 0;
      for (int token = block * g_.block_size; token < (block + 1) * g_.block_size; ++token) {
        if (!query_.view.contains(token)) continue;
        Widen(pool_.Token(query_.tables, kv_head_, token).key, g_.dtype, key.data());
        logits[count++] = logit_(Dot(q_.data(), key.data(), g_.head_dim));
      }
      masses_[block] = MassOf(logits.data(), count).log();
    }
  }

  void EstimateFromSummaries(Range blocks) {
    std::array<float, 2 * size_t{kMaxHeadDim}> summary;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      Widen(pool_.Unit(query_.tables, kv_head_, block), g_.unit_bytes() / SizeOf(g_.dtype),
            g_.dtype, summary.data());
      masses_[block] =
          g_.representation == Representation::kMean
              ? query_.scale * Dot(q_.data(), summary.data(), g_.head_dim)
              : logit_(UpperBound(q_.data(), summary.data(), &summary[g_.head_dim], g_.head_dim));
    }
  }

  void EstimateFromSketches(Range blocks) {
    const SketchQuery head(g_, query_.q_of(q_head_), query_.channel_scales.of(g_, kv_head_),
                           logit_);
    // A stretch is whole groups and whole blocks at once.
    const int stretch = std::max(kGroupTokens, g_.block_size);
    std::array<GroupValues, kMaxBlockSize / kGroupTokens> logits;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int token = block * g_.block_size;
      if (block == blocks.begin || token % stretch == 0) {
        for (int i = 0; i < stretch / kGroupTokens; ++i) {
          const int group = token / stretch * stretch / kGroupTokens + i;
          EstimateLogits(g_.sketch(), pool_.Unit(query_.tables, kv_head_, group), {&head, 1},
                         &logits[i]);
        }
      }
      masses_[block] =
          MassOf(reinterpret_cast<const float*>(&logits) + token % stretch, g_.block_size).log();
    }
  }

  const Geometry& g_;
  const PagePool& pool_;
  const ScoredQuery& query_;
  Logits logit_;
  int q_head_;
  int kv_head_;
  float* masses_;
  Channels q_{};
};

// `heads` are the query heads that have a say.
float Combine(const Geometry& g, const ScoredQuery& query, Range heads, int block) {
  if (!query.candidates.contains(block)) return kInfinity;
  std::array<float, kMaxQueryHeads> shares;
  float sum = 0;
  for (int i = 0; i < heads.size(); ++i) {
    sum += shares[i] = query.masses_of(heads.begin + i)[block];
  }
  return g.representation == Representation::kMean ? sum / static_cast<float>(heads.size())
                                                   : MassOf(shares.data(), heads.size()).log();
}

}  // namespace

void Score(const PagedBatch& batch, std::span<const ScoredQuery> queries) {
#pragma omp parallel
  {
#pragma omp for collapse(2) schedule(dynamic)
    for (const ScoredQuery& query : queries) {
      for (int head = 0; head < batch.q_heads(); ++head) QueryHead(batch, query, head).Estimate();
    }
#pragma omp for collapse(2) schedule(dynamic)
    for (const ScoredQuery& query : queries) {
      for (int head = 0; head < batch.geometry().kv_heads; ++head) {
        const Range heads = query.Voters(head, batch.tiling.heads_per_kv, batch.q_heads());
        for (int block = query.blocks.begin; block < query.blocks.end; ++block) {
          query.scores_of(head)[block] = Combine(batch.geometry(), query, heads, block);
        }
      }
    }
  }
}

}  // namespace winnow::cpu

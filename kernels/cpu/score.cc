// Estimates each block's attention mass per query head, and combines the heads into scores.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/simd.h"

namespace winnow::cpu {
namespace {

// One head of one query token.
class QueryHead {
 public:
  QueryHead(const PagedBatch& batch, const ScoredQuery& query, int q_head)
      : g_(batch.geometry()),
        pool_(batch.pool),
        query_(query),
        q_head_(q_head),
        kv_head_(q_head / batch.tiling.group),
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
        LogSumExp(masses_ + blocks.begin, blocks.size());
    for (int block = blocks.begin; block < blocks.end; ++block) masses_[block] -= total;
  }

 private:
  float Logit(float product) const {
    const float logit = query_.scale * product;
    return query_.soft_cap > 0 ? query_.soft_cap * std::tanh(logit / query_.soft_cap) : logit;
  }

  // The exact mass of blocks that are read anyway.
  void Measure(Range blocks) {
    std::array<float, kMaxBlockSize> logits;
    Channels key;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      int count = 0;
      for (int token = block * g_.block_size; token < (block + 1) * g_.block_size; ++token) {
        if (!query_.view.contains(token)) continue;
        Widen(pool_.Token(query_.tables, kv_head_, token).key, g_.dtype, key.data());
        logits[count++] = Logit(Dot(q_.data(), key.data(), g_.head_dim));
      }
      masses_[block] = LogSumExp(logits.data(), count);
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
              : Logit(UpperBound(q_.data(), summary.data(), &summary[g_.head_dim], g_.head_dim));
    }
  }

  struct Codes {
    QueryPlanes planes{};
    float step = 0;
    int sum = 0;
  };

  Codes Encode() const {
    Channels rotated = q_;
    Rotate(rotated.data(), g_.head_dim);
    Codes codes;
    for (const float x : rotated) codes.step = std::max(codes.step, std::abs(x) / kQueryLimit);
    for (int c = 0; c < g_.head_dim; ++c) {
      const int code = Quantize(rotated[c], codes.step, kQueryLimit);
      codes.sum += code;
      for (int plane = 0; plane < kQueryPlanes; ++plane) {
        codes.planes[plane][c / 64] |= static_cast<uint64_t>((code >> plane) & 1) << (c % 64);
      }
    }
    return codes;
  }

  void EstimateGroup(const Codes& codes, int index, float* logits) const {
    const SketchLayout layout = g_.sketch();
    const std::byte* sketch = pool_.Unit(query_.tables, kv_head_, index);
    const SketchLayout::Steps steps = layout.steps(sketch);

    Channels mean;
    std::copy_n(reinterpret_cast<const int8_t*>(sketch + layout.mean_offset()), g_.head_dim,
                mean.begin());
    const float base = steps.mean * Dot(q_.data(), mean.data(), g_.head_dim);

    std::array<int, kGroupTokens> sums;
    SumCodes(reinterpret_cast<const uint32_t*>(sketch), layout, codes.planes, sums.data());
    const std::byte* magnitudes = sketch + layout.magnitudes_offset();
    for (int i = 0; i < kGroupTokens; ++i) {
      const int product = std::to_integer<int>(magnitudes[i]) * (2 * sums[i] - codes.sum);
      logits[i] = Logit(base + steps.magnitude * codes.step * static_cast<float>(product));
    }
  }

  void EstimateFromSketches(Range blocks) {
    const Codes codes = Encode();
    // A stretch is whole groups and whole blocks at once.
    const int stretch = std::max(kGroupTokens, g_.block_size);
    std::array<float, kMaxBlockSize> logits;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int token = block * g_.block_size;
      if (block == blocks.begin || token % stretch == 0) {
        for (int i = 0; i < stretch; i += kGroupTokens) {
          EstimateGroup(codes, (token / stretch * stretch + i) / kGroupTokens, &logits[i]);
        }
      }
      masses_[block] = LogSumExp(&logits[token % stretch], g_.block_size);
    }
  }

  const Geometry& g_;
  const PagePool& pool_;
  const ScoredQuery& query_;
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
                                                   : LogSumExp(shares.data(), heads.size());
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
        const Range heads = query.Voters(head, batch.tiling.group, batch.q_heads());
        for (int block = query.blocks.begin; block < query.blocks.end; ++block) {
          query.scores_of(head)[block] = Combine(batch.geometry(), query, heads, block);
        }
      }
    }
  }
}

}  // namespace winnow::cpu

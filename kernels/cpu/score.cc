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
  QueryHead(const StepParams& params, const Query& query, int q_head)
      : g_(params.geometry),
        query_(query),
        q_head_(q_head),
        kv_head_(q_head / (params.q_heads / g_.kv_heads)),
        masses_(query.scoring.masses_of(q_head)) {
    Widen(query.q + int64_t{q_head} * g_.key_bytes(), g_.head_dim, g_.dtype, q_.data());
  }

  // Leaves the log of each block's share of this head's attention. For `mean`, just its logit.
  void Estimate() {
    const auto [blocks, candidates] = std::pair(query_.scoring.blocks, query_.scoring.candidates);
    g_.sketched() ? EstimateFromSketches(candidates) : EstimateFromSummaries(candidates);
    if (g_.representation == Representation::kMean) return;
    Measure({blocks.begin, candidates.begin});
    Measure({candidates.end, blocks.end});
    const float total = TotalMass(query_.scoring, q_head_) =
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
        Widen(g_.key(g_.block(query_.pages, kv_head_, token), token), g_.dtype, key.data());
        logits[count++] = Logit(Dot(q_.data(), key.data(), g_.head_dim));
      }
      masses_[block] = LogSumExp(logits.data(), count);
    }
  }

  void EstimateFromSummaries(Range blocks) {
    std::array<float, 2 * size_t{kMaxHeadDim}> summary;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const std::byte* page = query_.representation_pages[block / g_.span_units()];
      Widen(page + g_.summary_offset(kv_head_, block), g_.summary_bytes() / SizeOf(g_.dtype),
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
    const std::byte* span =
        query_.representation_pages[index / SketchLayout::kGroups] + g_.span_offset(kv_head_);
    const int group = index % SketchLayout::kGroups;
    const int first_key = group * kGroupTokens;
    const auto steps =
        reinterpret_cast<const SketchLayout::Steps*>(span + layout.steps_offset())[group];

    Channels mean;
    std::copy_n(reinterpret_cast<const int8_t*>(span + layout.mean_offset(group)), g_.head_dim,
                mean.begin());
    const float base = steps.mean * Dot(q_.data(), mean.data(), g_.head_dim);

    std::array<int, kGroupTokens> sums;
    SumCodes(reinterpret_cast<const uint32_t*>(span) + layout.sign_index(first_key, 0), layout,
             codes.planes, sums.data());
    const std::byte* magnitudes = span + layout.magnitudes_offset() + first_key;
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
  const Query& query_;
  int q_head_;
  int kv_head_;
  float* masses_;
  Channels q_{};
};

// `heads` are the query heads that have a say.
float Combine(const Geometry& g, const Scoring& scoring, Range heads, int block) {
  if (!scoring.candidates.contains(block)) return kInfinity;
  std::array<float, kMaxQueryHeads> shares;
  float sum = 0;
  for (int i = 0; i < heads.size(); ++i) {
    sum += shares[i] = scoring.masses_of(heads.begin + i)[block];
  }
  return g.representation == Representation::kMean ? sum / static_cast<float>(heads.size())
                                                   : LogSumExp(shares.data(), heads.size());
}

}  // namespace

void Score(const StepParams& params) {
  const int group = params.q_heads / params.geometry.kv_heads;
#pragma omp parallel
  {
#pragma omp for collapse(2) schedule(dynamic)
    for (size_t i = 0; i < params.queries.size(); ++i) {
      for (int head = 0; head < params.q_heads; ++head) {
        if (params.queries[i].scored()) QueryHead(params, params.queries[i], head).Estimate();
      }
    }
#pragma omp for collapse(2) schedule(dynamic)
    for (size_t i = 0; i < params.queries.size(); ++i) {
      for (int head = 0; head < params.geometry.kv_heads; ++head) {
        if (!params.queries[i].scored()) continue;
        const Scoring& scoring = params.queries[i].scoring;
        const Range heads = scoring.voters(head, group, params.q_heads);
        for (int block = scoring.blocks.begin; block < scoring.blocks.end; ++block) {
          scoring.scores_of(head)[block] = Combine(params.geometry, scoring, heads, block);
        }
      }
    }
  }
}

}  // namespace winnow::cpu

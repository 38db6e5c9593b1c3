// Draws each stripe's keys, and then gives them their weights. See docs/selection.md.
#include <omp.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/selection/estimate.h"
#include "kernels/selection/sampled_query.h"

namespace winnow::cpu {
namespace {

// Calls `body(query, stripes)` on all threads, until it has had every stripe of every query.
template <typename Body>
void ForEachStripe(const PagedBatch& batch, const Body& body) {
  const int kv_heads = batch.geometry().kv_heads;
  const int tokens = batch.work().scored;
  const int parts = CeilDiv(4 * omp_get_max_threads(), std::max(1, tokens * kv_heads));
#pragma omp parallel for collapse(3) schedule(dynamic)
  for (int token = 0; token < tokens; ++token) {
    for (int head = 0; head < kv_heads; ++head) {
      for (int part = 0; part < parts; ++part) {
        const QueryRun& run = Find::Run(batch, &Work::scored, token);
        if (!run.sampled()) continue;
        const SampledQuery query(batch, run, token - run.before.scored, head);
        const int count = query.stripes.count;
        const Range stripes = Range{0, count}.within(part, CeilDiv(count, parts));
        if (stripes.size() > 0) body(query, stripes);
      }
    }
  }
}

// The true logits of a query's heads.
class ExactLogits {
 public:
  explicit ExactLogits(const SampledQuery& query)
      : g_(query.pool.geometry),
        logit_{query.operands.scale, query.operands.soft_cap},
        q_(query.heads_per_kv) {
    for (int member = 0; member < query.heads_per_kv; ++member) {
      Widen(query.q(member), g_.head_dim, g_.dtype, q_[member].data());
    }
  }

  // Calls `body(member, logit)` for each.
  template <typename Body>
  void Of(StoredRow row, const Body& body) const {
    Channels key;
    Widen(row, g_.dtype, key.data());
    for (int member = 0; member < std::ssize(q_); ++member) {
      body(member, logit_(Dot(q_[member].data(), key.data(), g_.head_dim)));
    }
  }

 private:
  const Geometry& g_;
  Logits logit_;
  std::vector<Channels> q_;
};

// The best ranks so far: as many as a stripe draws, and one more for its bar. A histogram of the
// priorities gives a floor that so many have reached.
class BestRanks {
 public:
  explicit BestRanks(int drawn) : wanted_(drawn + 1) {}

  // No lower priority is worth offering.
  float floor() const { return PriorityBins::Floor(lowest_bin_); }

  void Offer(float priority, int position) {
    ranks_[size_++] = KeyRank::Of(priority, position);
    ++counts_[PriorityBins::Of(priority)];
    ++counted_;
    if (size_ == std::ssize(ranks_)) Cut();
  }

  // After some offers, none of which was below the floor.
  void RaiseFloor() {
    while (counted_ - counts_[lowest_bin_] >= wanted_) counted_ -= counts_[lowest_bin_++];
  }

  // The worst comes last, if there are as many as wanted.
  std::span<uint64_t> Cut() {
    const int offered = std::exchange(size_, 0);
    for (const uint64_t rank : std::span(ranks_).first(offered)) {
      ranks_[size_] = rank;
      size_ += KeyRank::Priority(rank) >= floor() ? 1 : 0;
    }
    const std::span left = std::span(ranks_).first(size_);
    if (size_ < wanted_) return left;
    std::ranges::nth_element(left, left.begin() + wanted_ - 1, std::greater());
    return left.first(size_ = wanted_);
  }

 private:
  std::array<uint64_t, 1024> ranks_;
  std::array<int, PriorityBins::kCount> counts_{};
  int wanted_;
  int size_ = 0;
  int lowest_bin_ = 0;
  int counted_ = 0;  // In that bin and those above.
};

class Drawer {
 public:
  explicit Drawer(const SampledQuery& query)
      : query_(query),
        stripes_(query.stripes),
        layout_(query.pool.geometry.sketch()),
        logits_(query.heads_per_kv),
        fixed_(query.heads_per_kv),
        log_totals_(query.heads_per_kv) {
    const Geometry& g = query.pool.geometry;
    const Operands& operands = query.operands;
    heads_.reserve(query.heads_per_kv);
    for (int member = 0; member < query.heads_per_kv; ++member) {
      heads_.emplace_back(g, query.q(member), operands.channel_scales.of(g, query.kv_head),
                          Logits{operands.scale, operands.soft_cap});
    }
    const ExactLogits exact(query);
    for (int nth = 0; nth < stripes_.fixed(); ++nth) {
      exact.Of(query.FixedKey(nth),
               [&](int member, float logit) { fixed_[member] = fixed_[member] + Mass{logit, 1}; });
    }
  }

  void Draw(int stripe) {
    Survey(stripe);
    BestRanks best(stripes_.drawn);
    ForEachGroup(stripe, 1, [&](int first, Range candidates) {
      GroupValues priorities;
      uint64_t passing =
          Prioritize(logits_, log_totals_.data(), query_.lots, first, best.floor(), priorities);
      if (!query_.attends) {
        std::copy_n(&priorities[candidates.begin - first], candidates.size(),
                    &query_.priority(candidates.begin));
      }
      for (; passing != 0; passing &= passing - 1) {
        const int key = std::countr_zero(passing);
        if (candidates.contains(first + key)) best.Offer(priorities[key], first + key);
      }
      best.RaiseFloor();
    });
    query_.NoteFixedKeys(stripe, stripes_.count);
    if (query_.attends) List(stripe, best.Cut());
  }

 private:
  // Estimates the logits of every `step`th group, and calls `body(its first key, its candidates)`.
  template <typename Body>
  void ForEachGroup(int stripe, int step, const Body& body) {
    const Stripe own = stripes_[stripe];
    const int groups = own.groups;
    for (int nth = 0; nth < groups; nth += step) {
      const int later = own.Group(std::min(nth + 4 * step, groups - 1));
      Prefetch(query_.Sketch(later), layout_.bytes());
      const int group = own.Group(nth);
      EstimateLogits(layout_, query_.Sketch(group), heads_, logits_.data());
      body(group * kGroupTokens, stripes_.candidates.within(group, kGroupTokens));
    }
  }

  void Survey(int stripe) {
    std::vector<Mass> masses(query_.heads_per_kv);
    ForEachGroup(stripe, Stripes::kSurveyStep, [&](int first, Range candidates) {
      for (int i = 0; i < query_.heads_per_kv; ++i) {
        masses[i] = masses[i] + MassOf(&logits_[i][candidates.begin - first], candidates.size());
      }
    });
    for (int i = 0; i < query_.heads_per_kv; ++i) {
      log_totals_[i] = LogTotal(fixed_[i].log(), masses[i].largest, masses[i].sum, stripes_.count);
    }
  }

  void List(int stripe, std::span<uint64_t> ranks) const {
    if (std::ssize(ranks) > stripes_.drawn) {
      const float log_bar = std::log(KeyRank::Priority(ranks.back()));
      for (int i = 0; i < query_.heads_per_kv; ++i) {
        query_.bars(stripe)[i] = {log_totals_[i] + log_bar, kNoise * heads_[i].loudness};
      }
      ranks = ranks.first(stripes_.drawn);
    }
    std::ranges::sort(ranks, {}, KeyRank::Position);
    for (int i = 0; i < stripes_.drawn; ++i) {
      query_.SetEntry(stripe * stripes_.drawn + i,
                      i < std::ssize(ranks) ? KeyRank::Position(ranks[i]) : -1);
    }
  }

  const SampledQuery& query_;
  const Stripes& stripes_;
  SketchLayout layout_;
  // These have an element for each query head.
  std::vector<SketchQuery> heads_;
  std::vector<GroupValues> logits_;
  std::vector<Mass> fixed_;
  std::vector<float> log_totals_;
};

void SetStripeWeights(const SampledQuery& query, const ExactLogits& exact, int stripe) {
  const int drawn = query.stripes.drawn;
  HeadBar* bars = query.bars(stripe);
  std::vector<float> logits(query.heads_per_kv);
  std::vector<Mass> skipped(query.weighed ? query.heads_per_kv : 0);
  const Range entries = {stripe * drawn, (stripe + (query.stripes[stripe].keys > drawn)) * drawn};
  // Until its weight is known, a key's place holds its magnitude. Apart, these loads overlap.
  const Geometry& g = query.pool.geometry;
  for (int entry = entries.begin; entry < entries.end; ++entry) {
    Prefetch(query.Key(entry).data, g.stored_bytes(g.head_dim));
    query.weight(entry) = query.Magnitude(entry);
  }
  for (int entry = entries.begin; entry < entries.end; ++entry) {
    TrueShare share;
    exact.Of(query.Key(entry), [&](int member, float logit) {
      share = share + TrueShare::Of(logits[member] = logit, bars[member]);
    });
    const float weight = query.weight(entry) = share.Weight(query.weight(entry));
    for (size_t i = 0; i < skipped.size(); ++i)
      skipped[i] = skipped[i] + Mass{logits[i], weight - 1};
  }
  for (size_t i = 0; i < skipped.size(); ++i) bars[i].skipped = skipped[i].log();
}

}  // namespace

void Draw(const PagedBatch& batch) {
  ForEachStripe(batch, [](const SampledQuery& query, Range stripes) {
    Drawer drawer(query);
    for (int stripe = stripes.begin; stripe < stripes.end; ++stripe) drawer.Draw(stripe);
  });
}

void SetWeights(const PagedBatch& batch) {
  ForEachStripe(batch, [](const SampledQuery& query, Range stripes) {
    if (!query.attends) return;
    const ExactLogits exact(query);
    for (int stripe = stripes.begin; stripe < stripes.end; ++stripe) {
      SetStripeWeights(query, exact, stripe);
    }
  });
}

}  // namespace winnow::cpu

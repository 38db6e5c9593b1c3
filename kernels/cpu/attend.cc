// Attention over a stream of keys, with a running softmax per column. See attention_plan.h.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/simd.h"

namespace winnow::cpu {
namespace {

constexpr int kKeys = 32;  // Widened to float at a time.
constexpr int kBands = 8;  // Of kLanes columns, which share those keys.
constexpr int kTileColumns = kBands * kLanes;
constexpr int kLeastSlots = 512;

// One column's result over some of its keys: the log of their mass, then their weighted mean value.
constexpr int PartialFloats(const Geometry& g) { return 1 + g.value_dim; }

// Where a tile's columns write.
class Results {
 public:
  Results(const StepParams& params, const Tile& tile, int kv_head, float* partials)
      : params_(params), tile_(tile), kv_head_(kv_head), partials_(partials) {}

  float* partial(int split, int column) const {
    const int64_t index = (tile_.first_partial + split) * params_.geometry.kv_heads + kv_head_;
    return partials_ + (index * kTileColumns + column) * PartialFloats(params_.geometry);
  }

  // Merges a column's partial results, `nth(i)`, with its sink.
  template <typename Nth>
  void Finish(int column, const Nth& nth) const {
    const Geometry& g = params_.geometry;
    const int group = params_.q_heads / g.kv_heads;
    const Query& query = params_.queries[tile_.query(column, group)];
    const int64_t head = tile_.q_head(column, group, kv_head_);

    const float sink = query.sink_logits == nullptr ? -kInfinity : query.sink_logits[head];
    float largest = std::max(sink, std::numeric_limits<float>::lowest());
    for (int i = 0; i < tile_.splits; ++i) largest = std::max(largest, *nth(i));
    float sum = std::exp(sink - largest);
    for (int i = 0; i < tile_.splits; ++i) sum += std::exp(*nth(i) - largest);

    std::array<float, kMaxValueDim> output{};
    for (int i = 0; i < tile_.splits && sum != 0; ++i) {
      const float* part = nth(i);
      const float share = std::exp(part[0] - largest) / sum;
      for (int c = 0; c < g.value_dim; ++c) output[c] += share * part[1 + c];
    }
    Narrow(output.data(), g.value_dim, g.dtype, query.output + head * g.value_bytes());
    query.lse[head] = largest + std::log(sum);
  }

 private:
  const StepParams& params_;
  const Tile& tile_;
  int kv_head_;
  float* partials_;
};

class Task {
 public:
  Task(const StepParams& params, const AttentionTask& task, int kv_head)
      : g_(params.geometry),
        task_(task),
        first_(params.queries[task.tile.first_query]),
        kv_head_(kv_head),
        bands_(band_storage_.data(), CeilDiv(task.tile.columns, kLanes)) {
    for (Band& band : bands_) {
      std::fill_n(band.q.begin(), g_.head_dim, Lanes{});
      std::fill_n(band.output.begin(), g_.value_dim, Lanes{});
      band.softmax = {};
      band.softmax.largest.fill(std::numeric_limits<float>::lowest());
      band.views = {};
    }
    const int group = params.q_heads / g_.kv_heads;
    for (int column = 0; column < task.tile.columns; ++column) {
      const Query& query = params.queries[task.tile.query(column, group)];
      const int64_t head = task.tile.q_head(column, group, kv_head);
      Widen(query.q + head * g_.key_bytes(), g_.head_dim, g_.dtype, keys_.data());
      Band& band = bands_[column / kLanes];
      band.views[column % kLanes] = query.view;
      for (int c = 0; c < g_.head_dim; ++c) band.q[c][column % kLanes] = keys_[c] * query.scale;
    }
  }

  void Run(const Results& results) {
    for (int slot = task_.slots.begin; slot < task_.slots.end;) {
      int count = 0;
      while (count < kKeys && slot < task_.slots.end) count += Load(slot++, count) ? 1 : 0;
      for (Band& band : bands_) Attend(band, count);
    }
    std::array<float, 1 + kMaxValueDim> whole;
    for (int column = 0; column < task_.tile.columns; ++column) {
      float* partial = task_.tile.splits > 1 ? results.partial(task_.split, column) : whole.data();
      const Band& band = bands_[column / kLanes];
      const int lane = column % kLanes;
      const float sum = band.softmax.sum[lane];
      partial[0] = band.softmax.largest[lane] + std::log(sum);
      for (int c = 0; c < g_.value_dim; ++c) {
        partial[1 + c] = sum == 0 ? 0 : band.output[c][lane] / sum;
      }
      if (task_.tile.splits == 1) results.Finish(column, [&](int) { return partial; });
    }
  }

 private:
  struct Band {
    std::array<Lanes, kMaxHeadDim> q;
    std::array<Lanes, kMaxValueDim> output;
    Softmax softmax;
    std::array<Range, kLanes> views;
  };

  // Widens a slot's key and value into `row`, unless no column sees them.
  bool Load(int slot, int64_t row) {
    const ReadList& list = first_.list;
    const int entry = kv_head_ * list.width + slot / list.run_tokens;
    const int token =
        first_.dense() ? slot : list.indices[entry] * list.run_tokens + slot % list.run_tokens;
    if (!task_.tile.seen_by_any.contains(token)) return false;
    Address block =
        first_.dense() ? g_.block(first_.pages, kv_head_, token) : list.addresses[entry];
    tokens_[row] = token;
    Widen(g_.key(block, token), g_.dtype, &keys_[row * g_.head_dim]);
    Widen(g_.value(block, token), g_.dtype, &values_[row * g_.value_dim]);
    return true;
  }

  void Attend(Band& band, int count) {
    // Rows past `count` hold older keys, whose logits go unused.
    std::array<Lanes, kKeys> logits{};
    MultiplyAdd({keys_.data(), RoundUp(count, 8), g_.head_dim, g_.head_dim, 1}, band.q.data(),
                /*skip_zeros=*/false, logits.data());
    bool masked = false;
    for (int key = 0; key < count; ++key) {
      if (const float cap = first_.soft_cap; cap > 0) {
        for (float& logit : logits[key]) logit = cap * std::tanh(logit / cap);
      }
      if (task_.tile.seen_by_all.contains(tokens_[key])) continue;
      masked = true;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!band.views[lane].contains(tokens_[key])) logits[key][lane] = -kInfinity;
      }
    }
    UpdateSoftmax(logits.data(), count, band.softmax, band.output.data(), g_.value_dim);
    MultiplyAdd({values_.data(), g_.value_dim, count, 1, g_.value_dim}, logits.data(),
                /*skip_zeros=*/masked, band.output.data());
  }

  const Geometry& g_;
  const AttentionTask& task_;
  const Query& first_;
  int kv_head_;
  std::array<Band, kBands> band_storage_;
  std::span<Band> bands_;
  std::array<int, kKeys> tokens_;
  std::array<float, size_t{kKeys} * kMaxHeadDim> keys_{};
  std::array<float, size_t{kKeys} * kMaxValueDim> values_;
};

}  // namespace

Attention::Attention()
    : target_tasks_(4 * omp_get_max_threads()),
      partials_(int64_t{target_tasks_} * kTileColumns * (1 + kMaxValueDim)) {}

void Attention::Run(const StepParams& params) {
  const int kv_heads = params.geometry.kv_heads;
  FindRuns(params.queries, runs_);
  PlanAttention(params.queries, runs_,
                {.group = params.q_heads / kv_heads,
                 .tile_columns = kTileColumns,
                 .target_tasks = target_tasks_ / kv_heads,
                 .least_slots = kLeastSlots},
                plan_);
#pragma omp parallel
  {
#pragma omp for collapse(2) schedule(dynamic)
    for (const AttentionTask& task : plan_.tasks) {
      for (int head = 0; head < kv_heads; ++head) {
        Task(params, task, head).Run(Results(params, task.tile, head, partials_.data()));
      }
    }
#pragma omp for
    for (const Tile& tile : plan_.merges) {
      for (int head = 0; head < kv_heads; ++head) {
        const Results results(params, tile, head, partials_.data());
        for (int column = 0; column < tile.columns; ++column) {
          results.Finish(column, [&](int split) { return results.partial(split, column); });
        }
      }
    }
  }
}

}  // namespace winnow::cpu

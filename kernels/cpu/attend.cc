// Attention over a stream of keys, with a running softmax per column. planner.h defines the terms.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "kernels/attention_task.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/element.h"
#include "kernels/cpu/primitives/rows.h"
#include "kernels/cpu/primitives/simd.h"
#include "kernels/leftovers.h"

namespace winnow::cpu {
namespace {

constexpr int kKeys = 32;                       // Widened to float at a time.
constexpr int kKeysAhead = 16;                  // Prefetched, in a list.
constexpr int kStrips = kTileColumns / kLanes;  // Of kLanes columns, which share those keys.

// Merges a column's partial results, which follow each other, with its sink.
void Finish(const Geometry& g, const Column& column, const float* partials, int count) {
  const auto part = [&](int i) { return partials + i * PagedBatch::PartialFloats(g); };
  const float sink = column.sink_logit();
  float largest = std::max(sink, std::numeric_limits<float>::lowest());
  for (int i = 0; i < count; ++i) largest = std::max(largest, part(i)[g.value_dim]);
  float sum = std::exp(sink - largest);
  for (int i = 0; i < count; ++i) sum += std::exp(part(i)[g.value_dim] - largest);

  std::array<float, kMaxValueDim> output{};
  for (int i = 0; i < count && sum != 0; ++i) {
    const float share = std::exp(part(i)[g.value_dim] - largest) / sum;
    for (int c = 0; c < g.value_dim; ++c) output[c] += share * part(i)[c];
  }
  Narrow(output.data(), g.value_dim, g.dtype, column.output());
  *column.lse() = largest + std::log(sum);
}

class Task {
 public:
  Task(const PagedBatch& batch, const AttentionTask& task, int kv_head)
      : g_(batch.geometry()),
        batch_(batch),
        task_(task),
        run_(task.run),
        operands_(batch.OperandsOf(run_)),
        weights_(batch.WeightsOf(run_, task.first_column / batch.tiling.heads_per_kv, kv_head)),
        kv_head_(kv_head),
        strips_(strip_storage_.data(), CeilDiv(task.columns, kLanes)) {
    for (Strip& strip : strips_) {
      std::fill_n(strip.q.begin(), g_.head_dim, Lanes{});
      std::fill_n(strip.output.begin(), g_.value_dim, Lanes{});
      strip.softmax = {};
      strip.softmax.largest.fill(std::numeric_limits<float>::lowest());
      strip.views = {};
    }
    for (int i = 0; i < task.columns; ++i) {
      const Column column = Column::Of(batch, run_, task.first_column + i, kv_head);
      Widen(column.q(), g_.head_dim, g_.dtype, keys_.data());
      Strip& strip = strips_[i / kLanes];
      strip.views[i % kLanes] = run_.View(column.nth);
      for (int c = 0; c < g_.head_dim; ++c) strip.q[c][i % kLanes] = keys_[c] * operands_.scale;
    }
  }

  void Run() {
    for (int slot = task_.slots.begin; slot < task_.slots.end;) {
      int count = 0;
      while (count < kKeys && slot < task_.slots.end) count += Load(slot++, count) ? 1 : 0;
      for (Strip& strip : strips_) Attend(strip, count);
    }
    std::array<float, kMaxValueDim + 1> whole;
    for (int i = 0; i < task_.columns; ++i) {
      const int column = task_.first_column + i;
      const bool split = run_.splits > 1;
      float* partial = split ? batch_.Partial(run_, column, kv_head_, task_.split) : whole.data();
      const Strip& strip = strips_[i / kLanes];
      const int lane = i % kLanes;
      const float sum = strip.softmax.sum[lane];
      for (int c = 0; c < g_.value_dim; ++c)
        partial[c] = sum == 0 ? 0 : strip.output[c][lane] / sum;
      partial[g_.value_dim] = strip.softmax.largest[lane] + std::log(sum);
      if (!split) Finish(g_, Column::Of(batch_, run_, column, kv_head_), partial, 1);
    }
  }

 private:
  struct Strip {
    std::array<Lanes, kMaxHeadDim> q;
    std::array<Lanes, kMaxValueDim> output;
    Softmax softmax;
    std::array<Range, kLanes> views;
  };

  struct Located {
    int position;
    StoredToken token;
  };

  bool listed() const { return task_.list.indices != nullptr; }

  // None if no column sees the slot's key.
  std::optional<Located> Locate(int slot) const {
    const int entry = slot >> task_.shift;
    const int position =
        listed() ? slot + (task_.list.indices[entry] - entry) * (1 << task_.shift) : slot;
    if (!task_.seen_by_any.contains(position)) return std::nullopt;
    const int page =
        listed() ? task_.list.pages[entry] : batch_.pool.PageOf(batch_.TablesOf(run_), position);
    return Located{position, operands_.Listed(batch_.pool, kv_head_, page, position)};
  }

  // Widens a slot's key and value into `row`, if a column sees them.
  bool Load(int slot, int64_t row) {
    const int ahead = std::min(slot + kKeysAhead, task_.slots.end - 1);
    if (const auto later = run_.listed() ? Locate(ahead) : std::nullopt) {
      Prefetch(later->token.key.data, g_.stored_bytes(g_.head_dim));
      Prefetch(later->token.value.data, g_.stored_bytes(g_.value_dim));
    }
    const std::optional<Located> located = Locate(slot);
    if (!located) return false;
    const StoredToken& token = located->token;
    positions_[row] = located->position;
    if (weights_ != nullptr) log_weights_[row] = std::log(weights_[slot]);
    Widen(token.key, g_.dtype, &keys_[row * g_.head_dim]);
    Widen(token.value, g_.dtype, &values_[row * g_.value_dim]);
    return true;
  }

  void Attend(Strip& strip, int count) {
    // Rows past `count` hold older keys, whose logits go unused.
    std::array<Lanes, kKeys> logits{};
    MultiplyAdd({keys_.data(), RoundUp(count, 8), g_.head_dim, g_.head_dim, 1}, strip.q.data(),
                /*skip_zeros=*/false, logits.data());
    bool masked = false;
    for (int key = 0; key < count; ++key) {
      if (const float cap = operands_.soft_cap; cap > 0) {
        for (float& logit : logits[key]) logit = cap * std::tanh(logit / cap);
      }
      if (weights_ != nullptr) {
        for (float& logit : logits[key]) logit += log_weights_[key];
      }
      if (task_.seen_by_all.contains(positions_[key])) continue;
      masked = true;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!strip.views[lane].contains(positions_[key])) logits[key][lane] = -kInfinity;
      }
    }
    UpdateSoftmax(logits.data(), count, strip.softmax, strip.output.data(), g_.value_dim);
    MultiplyAdd({values_.data(), g_.value_dim, count, 1, g_.value_dim}, logits.data(),
                /*skip_zeros=*/masked, strip.output.data());
  }

  const Geometry& g_;
  const PagedBatch& batch_;
  const AttentionTask& task_;
  const QueryRun& run_;
  const Operands& operands_;
  const float* weights_;
  int kv_head_;
  std::array<Strip, kStrips> strip_storage_;
  std::span<Strip> strips_;
  std::array<int, kKeys> positions_;
  std::array<float, kKeys> log_weights_;
  std::array<float, size_t{kKeys} * kMaxHeadDim> keys_{};
  std::array<float, size_t{kKeys} * kMaxValueDim> values_;
};

}  // namespace

void Attend(const PagedBatch& batch) {
  const Work work = batch.work();
  const int kv_heads = batch.geometry().kv_heads;
#pragma omp parallel
  {
#pragma omp for collapse(2) schedule(dynamic)
    for (int index = 0; index < work.tasks[kNarrow]; ++index) {
      for (int head = 0; head < kv_heads; ++head) {
        const QueryRun& run = Find::RunOfTask(batch, kNarrow, index);
        const AttentionTask task = AttentionTask::Of(batch, run, index, head);
        Task(batch, task, head).Run();
      }
    }
#pragma omp for nowait
    for (int index = 0; index < work.merged; ++index) {
      const QueryRun& run = Find::Run(batch, &Work::merged, index);
      const int column = index - run.before.merged;
      for (int head = 0; head < kv_heads; ++head) {
        Finish(batch.geometry(), Column::Of(batch, run, column, head),
               batch.Partial(run, column, head, 0), run.splits);
      }
    }
#pragma omp for nowait
    for (int row = 0; row < batch.rows; ++row) FillLeftovers<Find>(batch, row, 0, 1);
  }
}

}  // namespace winnow::cpu

// Scoring is cut into tasks: one KV head of one span, for a bundle of neighbouring tokens.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"

namespace winnow::cuda {

struct SpanTask {
  const int* table;  // Of representations.
  Range units;       // Those of the sequence that hold candidates. No others may be looked up.
  Range tokens;      // Among the batch's scored ones.
  int span;
  int kv_head;
};

// Those of one round. They are numbered by run, then by bundle, then by head, and then by span.
class SpanTasks {
 public:
  __device__ explicit SpanTasks(const Round& round) : round_(round) {
    const Work work = round.batch.work();
    const Range tokens = round.scratch.tokens;
    first_ = Before(work, tokens.begin, 0);
    count_ =
        static_cast<int>(Before(work, tokens.end, round.batch.tiling.bundle_tokens - 1) - first_);
  }

  __device__ int count() const { return count_; }

  __device__ SpanTask operator[](int nth) const {
    const PagedBatch& batch = round_.batch;
    const Geometry& g = batch.geometry();
    const QueryRun& run = Find::Run(batch, &Work::spans, (first_ + nth) / g.kv_heads);
    const Range blocks = run.Candidates(g);
    const Range spans = g.SpansOf(blocks);
    const int64_t index = first_ + nth - run.before.spans * g.kv_heads;
    const auto row = static_cast<int>(index / spans.size());
    const Range bundle = Range{0, run.tokens}.within(row / g.kv_heads, batch.tiling.bundle_tokens);
    const Range all = round_.scratch.tokens;
    return {.table = batch.TablesOf(run).representations,
            .units = Range{blocks.begin * g.block_size, blocks.end * g.block_size}.pieces(
                g.unit_tokens()),
            .tokens = {max(all.begin, run.before.scored + bundle.begin),
                       min(all.end, run.before.scored + bundle.end)},
            .span = spans.begin + static_cast<int>(index % spans.size()),
            .kv_head = row % g.kv_heads};
  }

 private:
  // The tasks of the bundles before this token. With `rounding`, those of a bundle that it cuts
  // too.
  __device__ int64_t Before(const Work& work, int token, int rounding) const {
    const PagedBatch& batch = round_.batch;
    const Geometry& g = batch.geometry();
    if (token == 0) return 0;
    if (token >= work.scored) return work.spans * g.kv_heads;
    const QueryRun& run = Find::Run(batch, &Work::scored, token);
    const int64_t bundles = (token - run.before.scored + rounding) / batch.tiling.bundle_tokens;
    return (run.before.spans + bundles * run.Spans(g).size()) * g.kv_heads;
  }

  const Round& round_;
  int64_t first_;
  int count_;
};

}  // namespace winnow::cuda

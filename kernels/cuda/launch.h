// The CUDA kernels of paged attention, as seen from the host. A launch only enqueues work: its
// errors surface in cudaGetLastError() or when the stream is done.
#pragma once

#include "kernels/call.h"
#include "kernels/cuda/primitives/stream.h"
#include "kernels/cuda/tuning.h"
#include "kernels/engine_batch.h"

namespace winnow::cuda {

// These two never overlap the kernel before them.
void Plan(const EngineBatch& batch, Stream stream);
void CopyPages(const PageCopies& copies, Stream stream);

// One round of scoring.
struct Round {
  PagedBatch batch;
  ScoringScratch scratch;
};

// Stores up to this many pieces, and prepares the round's queries. Either may be none. It never
// overlaps the kernel before it.
void Begin(const Round& round, int pieces, Stream stream);

// For up to this many units per KV head. These two do not wait for the kernel before them, which
// must not be the one that stored their keys.
void Sketch(const PagedBatch& batch, int units, Stream stream);
void Summarize(const PagedBatch& batch, int units, Stream stream);

// Stores all the pieces too, so that keys are read from memory once. It overlaps no kernel.
void StoreAndSketch(const PagedBatch& batch, int units, Stream stream);

// Selection of blocks, in order.
void ScoreSketches(const Round& round, const ScoreShape& shape, Stream stream);
void ScoreSummaries(const Round& round, int blocks, Stream stream);  // In place of ScoreSketches.
void MeasureFixed(const Round& round, Stream stream);
void SelectBlocks(const Round& round, const SelectShape& shape, Stream stream);
void Weigh(const Round& round, Stream stream);

// Fills the read lists of the tokens that sample.
void Draw(const Round& round, const DrawShape& shape, Stream stream);
// Points the read lists at the runs' hot tokens, of which each head has up to this many sets.
void FetchHot(const PagedBatch& batch, int sets, Stream stream);
// Gives the drawn keys their weights.
void SetWeights(const PagedBatch& batch, const Bounds& bounds, Stream stream);

// In place of all that follows Begin, for a call that is fused. The round has all of its tokens. It
// fetches sketches without waiting for the kernel before it.
void SampledStep(const Round& round, const StepShape& shape, Stream stream);
void MergeStripes(const PagedBatch& batch, int stripes, Stream stream);

// Some of the bands of sparse prefill, and the memory for their probes' masses.
struct ProbeRound {
  PagedBatch batch;
  Range bands;
  float* masses;
  int most_key_bands;
};

// Fills their lists. It overlaps no kernel, and the next must not overlap it.
void ChooseBands(const ProbeRound& round, Stream stream);

// For up to this many tasks per KV head.
void AttendNarrow(const PagedBatch& batch, const AttentionShape& shape, int tasks, Stream stream);
void AttendWide(const PagedBatch& batch, const AttentionShape& shape, int tasks, Stream stream);
// In place of that, where the current device has the kernel and PrefillShape serves. It launches
// nothing, and returns false, if the pages' strides are not for it.
bool HasPrefillKernel();
bool AttendPrefill(const PagedBatch& batch, int tasks, Stream stream);
// Merges up to this many split columns per KV head, and fills in what is left of every row.
void Finish(const PagedBatch& batch, int merged, Stream stream);

}  // namespace winnow::cuda

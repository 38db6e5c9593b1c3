// Which kernels a call launches, and in what order.
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/on_device.h"
#include "kernels/device_kernels.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace cuda {
namespace {

// A unit is scored only once it has left the recent tokens. So after writes of up to this many
// tokens, no query of the same call needs the units that they complete.
constexpr int MostWrittenUnscored(const Geometry& g, const Bounds& bounds) {
  return g.sketched() && bounds.most_stripes == 0 ? 16 : 1;
}

class Gpu final : public DeviceKernels {
 public:
  explicit Gpu(int ordinal) : ordinal_(ordinal), limits_(LimitsOf(ordinal)) {}

  Tiling ChooseTiling(const Geometry& geometry, int heads_per_kv, int most_tokens) const override {
    return cuda::ChooseTiling(geometry, heads_per_kv, most_tokens, limits_);
  }
  absl::Status Plan(const EngineBatch& batch, void* stream) const override {
    return OnDevice(ordinal_, [&] { cuda::Plan(batch, On(stream)); });
  }
  absl::Status Run(const PagedCall& call, void* stream, Haste haste) const override {
    return OnDevice(ordinal_, [&] {
      Stream on = On(stream);
      KernelList list(on.handle);
      // A list delays the first kernel by a few microseconds, and cannot be captured.
      if (haste == Haste::kThread && !IsCapturing(on.handle)) on.list = &list;
      const bool fused = call.bounds.fused && call.bounds.work.rows > 0;
      fused ? LaunchFused(call, on) : Launch(call, on);
      list.Launch();
    });
  }
  absl::Status Copy(const PageCopies& copies, void* stream) const override {
    return OnDevice(ordinal_, [&] { CopyPages(copies, On(stream)); });
  }

 private:
  Stream On(void* stream) const { return {static_cast<cudaStream_t>(stream), overlap_}; }

  void LaunchFused(const PagedCall& call, Stream stream) const {
    const Bounds& bounds = call.bounds;
    const Work& work = bounds.work;
    const Geometry& g = call.batch.geometry();
    const int64_t token_bytes = bounds.ScoredTokenBytes(g, call.batch.tiling.heads_per_kv);
    Round round = {call.batch, {call.scratch.data(), token_bytes, 0, {0, work.scored}}};
    round.batch.partials = reinterpret_cast<float*>(round.scratch.record(work.scored));

    // The tokens of a run may draw from the groups that it completes.
    const bool sketches_first = work.units > 0 && bounds.most_written > 1;
    const StepShape shape = ChooseStepShape(work.rows * g.kv_heads, bounds.most_stripes, limits_);
    Begin(round, work.pieces, stream);
    if (sketches_first) Sketch(round.batch, work.units, stream.serial());
    SampledStep(round, shape, sketches_first ? stream.serial() : stream);
    if (work.units > 0 && !sketches_first) Sketch(round.batch, work.units, stream);
    MergeStripes(round.batch, shape.stripes, stream);
  }

  void Launch(const PagedCall& call, Stream stream) const {
    const PagedBatch& batch = call.batch;
    const Bounds& bounds = call.bounds;
    const Work& work = bounds.work;
    const Geometry& g = batch.geometry();
    // Kernels read the plan and q at once, so the first of a call overlaps nothing.
    bool first = true;
    const auto next = [&] { return std::exchange(first, false) ? stream.serial() : stream; };
    // Each of these two is done once, at the first place that asks for it.
    int pieces = work.pieces;
    const auto begin = [&](const Round& round) {
      if (pieces == 0 && round.scratch.tokens.size() == 0) return;
      Begin(round, std::exchange(pieces, 0), next());
    };
    int units = work.units;
    const auto represent = [&](Stream on) {
      if (units > 0) (g.sketched() ? Sketch : Summarize)(batch, std::exchange(units, 0), on);
    };

    const bool units_are_scored =
        work.scored > 0 && bounds.most_written > MostWrittenUnscored(g, bounds);
    if (work.rows == 0 || units_are_scored) {
      if (g.sketched() && pieces > 0 && bounds.most_written >= kGroupTokens) {
        StoreAndSketch(batch, std::exchange(units, 0), stream);
        pieces = 0;
      }
      begin({batch});
      represent(stream.serial());
      if (work.rows == 0) return;
    }
    call.ForEachRound([&](const ScoringScratch& scratch) {
      const Round round = {batch, scratch};
      begin(round);
      if (bounds.most_blocks > 0) Select(round, bounds, stream);
      if (bounds.most_stripes == 0) return;
      const int lists = scratch.tokens.size() * g.kv_heads;
      Draw(round, ChooseDrawShape(g, lists, bounds.most_stripes, limits_), stream);
    });
    begin({batch});
    if (bounds.most_sets > 0) FetchHot(batch, bounds.most_sets, next());
    if (bounds.most_stripes > 0) SetWeights(batch, bounds, stream);
    if (work.bands > 0) {
      ChooseAllBands(call, stream);
      first = true;
    }
    for (const Width width : {kNarrow, kWide}) {
      if (work.tasks[width] == 0) continue;
      const Stream on = next();
      if (width == kWide && prefills_ && PrefillShape::Serves(g, batch.tiling, bounds.listed) &&
          AttendPrefill(batch, work.tasks[width], on)) {
        continue;
      }
      AttentionShape shape =
          ChooseAttentionShape(g, batch.tiling.kernels[width].tile_columns, limits_);
      if (work.scored == 0) shape = ForExactTasks(shape);
      (width == kWide ? AttendWide : AttendNarrow)(batch, shape, work.tasks[width], on);
    }
    // It runs beside attention. A launch that only scores has none.
    represent(work.tasks[kNarrow] + work.tasks[kWide] > 0 ? stream : stream.serial());
    Finish(batch, work.merged, next());
  }

  static void ChooseAllBands(const PagedCall& call, Stream stream) {
    const int seen = call.bounds.most_probed;
    const Range all = {0, call.bounds.work.bands};
    const auto bands = static_cast<int>(std::min<int64_t>(
        all.end, std::ssize(call.scratch) / ProbeBytes(call.batch.q_heads(), seen)));
    for (int round = 0; round * bands < all.end; ++round) {
      ChooseBands({call.batch, all.within(round, bands),
                   reinterpret_cast<float*>(call.scratch.data()), CeilDiv(seen, kBandTokens)},
                  stream);
    }
  }

  void Select(const Round& round, const Bounds& bounds, Stream stream) const {
    const Geometry& g = round.batch.geometry();
    const Tiling& tiling = round.batch.tiling;
    const int tokens = round.scratch.tokens.size();
    const int64_t spans = std::min(bounds.work.spans, int64_t{tokens} * bounds.most_spans);
    const int64_t tasks = std::max<int64_t>(1, spans * g.kv_heads);
    if (g.sketched()) {
      const int quartets =
          std::min(bounds.usual_scored, tiling.bundle_tokens) * CeilDiv(tiling.heads_per_kv, 4);
      ScoreSketches(round, ChooseScoreShape(g, tasks, quartets, limits_), stream);
    } else {
      ScoreSummaries(round, ChooseSummaryBlocks(tasks, limits_), stream);
    }
    if (g.representation != Representation::kMean) MeasureFixed(round, stream);
    const int terms = bounds.shared ? round.batch.q_heads() : tiling.heads_per_kv;
    SelectBlocks(round, ChooseSelectShape(tokens * g.kv_heads, bounds.most_blocks, terms, limits_),
                 stream);
    if (bounds.weighed) Weigh(round, stream);
  }

  int ordinal_;
  DeviceLimits limits_;
  bool overlap_ = CanOverlapKernels();
  bool prefills_ = HasPrefillKernel();
};

absl::Status CheckGpu(int ordinal) {
  cudaDeviceProp properties{};
  if (cudaGetDeviceProperties(&properties, ordinal) != cudaSuccess) {
    return absl::InternalError(
        absl::StrCat("cannot open cuda:", ordinal, ": ", cudaGetErrorString(cudaGetLastError())));
  }
  if (properties.major >= 8) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(properties.name, " has compute capability ",
                                                    properties.major, ".", properties.minor,
                                                    ", and Winnow needs 8.0 or later"));
}

}  // namespace
}  // namespace cuda

absl::StatusOr<const DeviceKernels*> CudaKernels(int ordinal) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const kOpened = new std::map<int, cuda::Gpu>;
  absl::MutexLock lock(&mutex);
  if (!kOpened->contains(ordinal)) {
    WINNOW_RETURN_IF_ERROR(cuda::CheckGpu(ordinal));
    WINNOW_RETURN_IF_ERROR(
        cuda::OnDevice(ordinal, [&] { kOpened->try_emplace(ordinal, ordinal); }));
  }
  return &kOpened->at(ordinal);
}

}  // namespace winnow

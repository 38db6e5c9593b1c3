#include <omp.h>

#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/device_kernels.h"

namespace winnow {
namespace {

void SelectBlocks(const PagedBatch& batch, const ScoringScratch& scratch) {
  std::vector<ScoredQuery> queries;
  for (int i = scratch.tokens.begin; i < std::min(scratch.tokens.end, batch.work().scored); ++i) {
    const QueryRun& run = Find::Run(batch, &Work::scored, i);
    if (!run.sampled()) queries.push_back(ScoredQuery::Of(batch, run, scratch, i));
  }
  if (queries.empty()) return;
  cpu::Score(batch, queries);
  cpu::Select(batch, queries);
  if (std::ranges::any_of(queries, &ScoredQuery::weighed)) cpu::Weigh(batch, queries);
}

class Cpu final : public DeviceKernels {
 public:
  Tiling ChooseTiling(const Geometry& g, int heads_per_kv, int /*most_tokens*/) const override {
    const Tiling::Kernel only = {cpu::kTileColumns, tasks_ / g.kv_heads};
    return {.heads_per_kv = heads_per_kv,
            .kernels = {only, {only.tile_columns, 0}},
            .narrow_columns = std::numeric_limits<int>::max(),
            .least_slots = 512,
            .bundle_tokens = 1};
  }

  absl::Status Plan(const EngineBatch& batch, void* /*stream*/) const override {
    for (int i = 0; i < batch.sequences; ++i) batch.Describe(i, 0, 1, std::identity());
    *batch.plan.work = batch.Plan(SerialScan());
    return absl::OkStatus();
  }

  absl::Status Run(const PagedCall& call, void* /*stream*/, Haste /*haste*/) const override {
    const PagedBatch& batch = call.batch;
    const Bounds& bounds = call.bounds;
    if (bounds.work.pieces + bounds.work.units > 0) cpu::Append(batch);
    if (bounds.work.rows == 0) return absl::OkStatus();
    call.ForEachRound([&](const ScoringScratch& scratch) { SelectBlocks(batch, scratch); });
    if (bounds.most_stripes > 0) cpu::Draw(batch);
    if (bounds.most_sets > 0) cpu::FetchHot(batch);
    if (bounds.most_stripes > 0) cpu::SetWeights(batch);
    if (bounds.work.bands > 0) cpu::ChooseBands(batch);
    cpu::Attend(batch);
    return absl::OkStatus();
  }

  absl::Status Copy(const PageCopies& copies, void* /*stream*/) const override {
#pragma omp parallel for collapse(2)
    for (int pair = 0; pair < copies.count; ++pair) {
      for (int head = 0; head < copies.pool.geometry.kv_heads; ++head) {
        copies.Copy(pair, head, 0, 1);
      }
    }
    return absl::OkStatus();
  }

 private:
  // It is fixed, since a plan and its calls must agree on it.
  const int tasks_ = 4 * omp_get_max_threads();
};

}  // namespace

const DeviceKernels& CpuKernels() {
  static const auto* const kKernels = new Cpu;
  return *kKernels;
}

}  // namespace winnow

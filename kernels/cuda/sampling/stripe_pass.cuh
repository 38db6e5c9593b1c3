// Passes over the sketches of one stripe. A warp takes a *chunk* of four groups at a time, and
// gives each of its lanes 32 keys for one head of a quartet.
#pragma once

#include "kernels/cuda/primitives/shared_fetch.cuh"
#include "kernels/cuda/selection/sketch_products.cuh"
#include "kernels/selection/sampled_query.h"

namespace winnow::cuda {

// One lane's part of a chunk.
template <int kSteps>
struct LaneChunk {
  LaneSketches<kSteps> sketches;
  int first_key;  // The position of its group. Negative past the end of the pass.
  Range candidates;

  __device__ int position(int nth) const { return first_key + sketches.KeyInGroup(nth); }
  __device__ bool all_candidates() const {
    return candidates.begin <= first_key && first_key + kGroupTokens <= candidates.end;
  }

  // Calls `body(nth, x)` for each key, where x is its estimated logit less `offset`, in base 2.
  template <typename Body>
  __device__ void Estimate(const LaneQuery<kSteps>& query, float offset, const Body& body) const {
    const auto line = sketches.LineFor(query);
    // These also undo the factors that `set` and `magnitude` come with.
    const float weight = line.slope * (kLog2E * 0x1p101F);
    const float bias = line.slope * (kLog2E * -0x1p-49F) * query.code_sum;
    const auto for_each_key = [&](float base, const auto& finish) {
      sketches.template ForEachKey<4>(
          query.planes, [&](int /*half*/, int nth, float set, float magnitude) {
            body(nth, finish(fmaf(magnitude, fmaf(set, weight, bias), base * kLog2E)));
          });
    };
    if (!__any_sync(kWholeWarp, query.soft_cap > 0)) {
      return for_each_key(line.base - offset, [](float x) { return x; });
    }
    for_each_key(line.base, [&](float x) {
      return fmaf(-kLog2E, offset, SoftCap(x, query.soft_cap * kLog2E));
    });
  }
};

// A warp's own stages in shared memory.
struct WarpStages {
  int warp;
  std::byte* memory;
  SharedFetch* fetches;
  unsigned taken = 0;  // Chunks, of all stripes so far.

  __device__ void Open() const {
    if (Lane() < DrawShape::kMaxStages) fetches[Lane()].Open(DrawShape::kChunkGroups);
    __syncwarp();
  }
};

// A warp's chunks, on their way through its stages. There is a *survey* for every eight query
// heads, and then the pass that draws. That one begins with the surveyed groups, while the L2 cache
// still has them. In each pass a warp has the chunks whose numbers are its own, modulo the warps'.
template <int kSteps>
class StripePasses {
 public:
  static constexpr int kSurveyHeads = 8;

  // It asks for the first sketches.
  __device__ StripePasses(const SampledQuery& query, const Stripe& stripe, WarpStages& stages)
      : query_(query), stripe_(stripe), stages_(stages) {
    LookUp();
    for (int i = 0; i < kStages; ++i) Order(stages.taken + i);
  }

  __device__ int warp() const { return stages_.warp; }
  // Of all warps together, in one pass.
  __device__ int chunks(bool survey) const { return (groups(survey) + kGroups - 1) / kGroups; }

  // Waits for the warp's next chunk.
  __device__ LaneChunk<kSteps> Take() const {
    const unsigned nth = stages_.taken;
    stages_.fetches[nth % kStages].Await(static_cast<int>(nth / kStages));
    return {{Place(nth), layout()}, first_keys_[0], query_.stripes.candidates};
  }
  __device__ void Release() {
    __syncwarp();
    Order(stages_.taken++);
  }

 private:
  static constexpr int kStages = DrawShape::Stages(128 * kSteps);
  static constexpr unsigned kGroups = DrawShape::kChunkGroups;
  static constexpr unsigned kStep = Stripes::kSurveyStep;
  // The lanes that share a group of a chunk each look up another chunk's.
  static constexpr unsigned kBatch = SharedFetch::kPieceLanes;
  static_assert(kGroups * kBatch == 32 && kGroupTokens == 2 * kLaneKeys);

  __device__ SketchLayout layout() const { return query_.pool.geometry.sketch(); }
  __device__ unsigned groups(bool survey) const {
    return survey ? CeilDiv<unsigned>(stripe_.groups, kStep) : stripe_.groups;
  }
  __device__ std::byte* Place(unsigned nth) const {
    return stages_.memory + (nth % kStages * kGroups + Lane() / kBatch) * layout().bytes();
  }

  // For the next batch of orders.
  __device__ void LookUp() {
    const int warps = Threads() / 32;
    const unsigned in_survey = (chunks(true) - warp() + warps - 1) >> (__ffs(warps) - 1);
    const unsigned in_surveys = in_survey * CeilDiv<unsigned>(query_.heads_per_kv, kSurveyHeads);
    const unsigned order = ordered_ + Lane() % kBatch;
    const bool survey = order < in_surveys;
    unsigned turn = survey ? order : order - in_surveys;
    if (survey && query_.heads_per_kv > kSurveyHeads) turn %= in_survey;

    // In place of a group past the end comes the last.
    const unsigned first = kGroups * (turn * warps + warp());
    const unsigned nth = min(first + Lane() / kBatch, groups(survey) - 1);
    const unsigned later = nth - groups(true);
    const int group =
        stripe_.Group(nth < groups(true) ? nth * kStep : later + later / (kStep - 1) + 1);
    const bool wanted = first < groups(survey);
    group_ = !wanted ? kNoChunk : nth == first + Lane() / kBatch ? group : ~group;
    LoadIf(wanted, query_.SketchPage(group), page_);
  }

  __device__ void Order(unsigned nth) {
    const int own = __shfl_sync(kWholeWarp, group_, ordered_ % kBatch, kBatch);
    const int page = __shfl_sync(kWholeWarp, page_, ordered_ % kBatch, kBatch);
    first_keys_[0] = first_keys_[kStages - 1];
    first_keys_[kStages - 1] = own * kGroupTokens;
    if (own == kNoChunk) return;
    stages_.fetches[nth % kStages].Order(Place(nth), query_.Sketch(max(own, ~own), page),
                                         layout().bytes());
    if (++ordered_ % kBatch == 0) LookUp();
  }

  static constexpr int kNoChunk = -kMaxTokens / kGroupTokens - 1;

  const SampledQuery& query_;
  const Stripe& stripe_;
  WarpStages& stages_;
  unsigned ordered_ = 0;
  // What the lane has looked up. A group that only stands in has its bits inverted, and so its keys
  // have negative positions.
  int group_ = 0;
  int page_ = 0;
  int first_keys_[kStages] = {};  // Of the lane's groups in the chunks on their way.
};

}  // namespace winnow::cuda

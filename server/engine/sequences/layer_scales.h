// The channel scales of one layer of a cache, which all its sequences share.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/cache/layer.h"
#include "server/engine/sequences/scale_learner.h"

namespace winnow {

class Launch;

// Scales that are learned change now and then, but never within a launch. Each sequence's layer
// is then sketched again before it is next scored. That happens in place: a fork that shares the
// pages is outdated too, so it will not read them as they were.
class LayerScales {
 public:
  // With none given, a cache of sketches learns them.
  LayerScales(const Geometry& g, std::vector<float> given)
      : learns_(g.sketched() && given.empty()), values_(std::move(given)) {}

  // Calls `show(ScaleLearner&)` if it learns.
  template <typename Show>
  void Learn(const Geometry& g, const Show& show) {
    if (!learns_) return;
    if (learner_ == nullptr) learner_ = std::make_unique<ScaleLearner>(g);
    show(*learner_);
    if (auto better = learner_->Review(newest())) next_ = *std::move(better);
  }

  // [kv_heads, head_dim], or empty for all ones: those of the launch that is being filled, and
  // those that later ones will have.
  const std::vector<float>& values() const { return values_; }
  const std::vector<float>& newest() const { return next_.empty() ? values_ : next_; }
  // The most that the next two take of a launch's inputs.
  int64_t input_bytes() const;

  // For a write to this layer, from this position on.
  ChannelScales StageForWrite(Layer& layer, int position, Launch& launch);
  // For a query. It also has the launch sketch what is outdated of the layer, and returns none if
  // some of that is left for another launch.
  std::optional<ChannelScales> StageForQuery(Layer& layer, const Layout& layout,
                                             const Memory& memory, Launch& launch);

 private:
  bool learns_;
  std::vector<float> values_;
  std::vector<float> next_;
  uint64_t version_ = 0;
  std::unique_ptr<ScaleLearner> learner_;
  // The launch that has used them last, and where it has them.
  uint64_t launch_ = 0;
  ChannelScales staged_;
};

}  // namespace winnow

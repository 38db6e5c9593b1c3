#include "server/engine/sequences/layer_scales.h"

#include "server/engine/scheduling/launch.h"

namespace winnow {
namespace {

// Sketching keys takes about as long as reading them this many times.
constexpr int kSketchingCost = 4;
// As Launch::allowance: the most that one layer's sketching takes of a launch, even a decode
// step's.
constexpr int64_t kMostSketching = int64_t{1} << 30;

}  // namespace

int64_t LayerScales::input_bytes() const {
  return newest().empty() ? 0 : std::ssize(newest()) * int64_t{sizeof(float)} + Launch::kAlignment;
}

ChannelScales LayerScales::StageForWrite(Layer& layer, int position, Launch& launch) {
  if (std::exchange(launch_, launch.number()) != launch.number()) {
    if (!next_.empty()) {
      values_ = std::exchange(next_, {});
      ++version_;
    }
    if (!values_.empty()) {
      const auto input = launch.Input<float>(std::ssize(values_));
      std::ranges::copy(values_, input.host.begin());
      staged_ = {input.device};
    }
  }
  layer.UseScales(version_, position);
  return staged_;
}

std::optional<ChannelScales> LayerScales::StageForQuery(Layer& layer, const Layout& layout,
                                                        const Memory& memory, Launch& launch) {
  const ChannelScales scales = StageForWrite(layer, layer.length(), launch);
  if (!layer.outdated()) return scales;
  const Geometry& g = layout.geometry;
  const int64_t group_cost = int64_t{kGroupTokens} * g.kv_heads * g.stored_bytes(g.head_dim) *
                             (layout.hot_tokens > 0 ? Launch::kTransferCost : kSketchingCost);
  const Range positions = layer.TakeOutdated(
      CeilDiv(std::clamp<int64_t>(launch.allowance, 1, kMostSketching), group_cost));
  launch.allowance -= positions.size() / kGroupTokens * group_cost;

  Descriptor descriptor = layer.Describe(layout, memory);
  descriptor.position = positions.begin;
  descriptor.tokens = positions.size();
  descriptor.stored = true;
  launch.writes.push_back({descriptor, {.channel_scales = scales}});
  return layer.outdated() ? std::nullopt : std::optional(scales);
}

}  // namespace winnow

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/cpu/cpu.h"

namespace winnow::cpu {
namespace {

void FetchForHead(const Geometry& g, const Query& query, int head) {
  const HotBlocks& hot = query.hot;
  const std::span tags(hot.tags(head), hot.slots);
  const std::span indices(query.list.indices_of(head), query.list.width);
  Address* addresses = query.list.addresses_of(head);
  if (!query.scored()) std::iota(indices.begin(), indices.end(), query.view.begin / g.block_size);
  for (HotBlocks::Tag& tag : tags) tag = hot.Checked(tag);

  std::vector<int> misses;
  for (int i = 0; i < std::ssize(indices) && indices[i] >= 0; ++i) {
    const auto found =
        std::ranges::find(tags, static_cast<uint32_t>(indices[i]), &HotBlocks::Tag::block);
    if (found == tags.end()) {
      misses.push_back(i);
    } else {
      found->last_use = hot.now;
      addresses[i] = hot.block(g, head, static_cast<int>(found - tags.begin()));
    }
  }
  hot.misses[head] = static_cast<int>(misses.size());

  for (const int i : misses) {
    addresses[i] = query.pages[indices[i]] + g.head_offset(head);
    const auto oldest = std::ranges::min_element(tags, {}, &HotBlocks::Tag::last_use);
    if (oldest->last_use == hot.now) continue;
    *oldest = {static_cast<uint32_t>(indices[i]), hot.now};
    Address slot = hot.block(g, head, static_cast<int>(oldest - tags.begin()));
    std::memcpy(slot, addresses[i], g.block_bytes());
    addresses[i] = slot;
  }
}

}  // namespace

void FetchBlocks(const StepParams& params) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (const Query& query : params.queries) {
    for (int head = 0; head < params.geometry.kv_heads; ++head) {
      if (query.tiered()) FetchForHead(params.geometry, query, head);
    }
  }
}

}  // namespace winnow::cpu

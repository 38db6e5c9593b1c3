#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu.h"

namespace winnow::cpu {
namespace {

void FetchForHead(const PagedBatch& batch, const QueryRun& run, int head) {
  const Geometry& g = batch.geometry();
  const HotBlocks& hot = batch.OperandsOf(run).hot;
  const std::span tags(hot.tags(head), hot.slots);
  const ReadLists list = batch.ListOf(run, 0, head);
  const std::span indices(list.indices, run.ListSize(g, 0));
  if (!run.scored()) std::iota(indices.begin(), indices.end(), run.View(0).begin / g.block_size);
  for (HotBlocks::Tag& tag : tags) tag = hot.Checked(tag);

  std::vector<int> misses;
  for (int i = 0; i < std::ssize(indices) && indices[i] >= 0; ++i) {
    const auto found =
        std::ranges::find(tags, static_cast<uint32_t>(indices[i]), &HotBlocks::Tag::block);
    if (found == tags.end()) {
      misses.push_back(i);
    } else {
      found->last_use = hot.now;
      list.pages[i] = ~static_cast<int>(found - tags.begin());
    }
  }
  hot.misses[head] = static_cast<int>(misses.size());

  for (const int i : misses) {
    const int first = indices[i] * g.block_size;
    list.pages[i] = batch.pool.PageOf(batch.TablesOf(run), first);
    const auto oldest = std::ranges::min_element(tags, {}, &HotBlocks::Tag::last_use);
    if (oldest->last_use == hot.now) continue;
    *oldest = {static_cast<uint32_t>(indices[i]), hot.now};
    const auto slot = static_cast<int>(oldest - tags.begin());
    const StoredToken source = batch.pool.InPage(list.pages[i], head, first);
    for (int byte = 0; byte < g.block_bytes(); byte += 16) {
      std::memcpy(hot.block(g, head, slot) + byte, HotBlocks::Source(g, source, byte), 16);
    }
    list.pages[i] = ~slot;
  }
}

}  // namespace

void FetchBlocks(const PagedBatch& batch) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int i = 0; i < batch.run_count; ++i) {
    for (int head = 0; head < batch.geometry().kv_heads; ++head) {
      const QueryRun& run = batch.runs[i];
      if (run.fetched && run.tokens > 0) FetchForHead(batch, run, head);
    }
  }
}

}  // namespace winnow::cpu

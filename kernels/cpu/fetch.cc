#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/cpu.h"

namespace winnow::cpu {
namespace {

void CopyToken(const Geometry& g, const StoredToken& from, const StoredToken& to) {
  for (int i = 0; i < StoredToken::Chunks(g); ++i)
    std::memcpy(to.chunk(g, i), from.chunk(g, i), 16);
  if (g.fp8) from.CopyScalesTo(to);
}

void FetchForSet(const PagedBatch& batch, const QueryRun& run, int head, int set) {
  const Geometry& g = batch.geometry();
  const HotTokens& hot = batch.OperandsOf(run).hot;
  const std::span tags(hot.tags(head, set), hot.set_slots());
  const auto slot_of = [&](auto tag) {
    return set * hot.set_slots() + static_cast<int>(tag - tags.begin());
  };
  const ReadLists list = batch.ListOf(run, 0, head);
  for (HotTokens::Tag& tag : tags) tag = hot.Checked(tag);

  std::vector<int> misses;
  const int size = run.ListSize(g, 0);
  for (int i = 0; i < size; ++i) {
    const int entry = run.scored() ? list.indices[i] : (run.View(0).begin >> hot.shift) + i;
    if (entry < 0 || hot.SetOf(entry) != set) continue;
    if (!run.scored()) list.indices[i] = entry;
    const auto found =
        std::ranges::find(tags, static_cast<uint32_t>(entry), &HotTokens::Tag::entry);
    if (found == tags.end()) {
      misses.push_back(i);
    } else {
      found->last_use = hot.now;
      list.pages[i] = ~slot_of(found);
    }
  }
  hot.misses[head * hot.sets() + set] = static_cast<int>(misses.size()) << hot.shift;

  const KvArrays slots = hot.OfHead(g, head);
  for (const int i : misses) {
    const int first = list.indices[i] << hot.shift;
    list.pages[i] = batch.pool.PageOf(batch.TablesOf(run), first);
    const auto oldest = std::ranges::min_element(tags, {}, &HotTokens::Tag::last_use);
    if (oldest->last_use == hot.now) continue;
    *oldest = {static_cast<uint32_t>(list.indices[i]), hot.now};
    for (int token = 0; token < 1 << hot.shift; ++token) {
      CopyToken(g, batch.pool.InPage(list.pages[i], head, first + token),
                slots.at(g, slot_of(oldest), 0, token));
    }
    list.pages[i] = ~slot_of(oldest);
  }
}

}  // namespace

void FetchHot(const PagedBatch& batch) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int i = 0; i < batch.run_count; ++i) {
    for (int head = 0; head < batch.geometry().kv_heads; ++head) {
      const QueryRun& run = batch.runs[i];
      if (!run.fetched || run.tokens == 0) continue;
      for (int set = 0; set < batch.OperandsOf(run).hot.sets(); ++set) {
        FetchForSet(batch, run, head, set);
      }
    }
  }
}

}  // namespace winnow::cpu

#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/radix_select.h"

namespace winnow::cpu {

void Select(const PagedBatch& batch, std::span<const ScoredQuery> queries) {
  const Geometry& g = batch.geometry();
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (const ScoredQuery& query : queries) {
    for (int head = 0; head < g.kv_heads; ++head) {
      const Range blocks = query.blocks;
      const ReadLists list = query.list_of(head);
      ChooseBest(std::span<const float>(query.scores_of(head) + blocks.begin, blocks.size()),
                 query.count, blocks.begin, list.indices);
      std::transform(list.indices, list.indices + query.count, list.pages, [&](int block) {
        return batch.pool.PageOf(query.tables, block * g.block_size);
      });
    }
  }
}

}  // namespace winnow::cpu

#include "server/engine/operators/index.h"

namespace winnow::ops {

// A counting sort.
Index Index::Transposed(int64_t columns) const {
  const Pattern pattern = view();
  const auto for_each_pair = [&](const auto& visit) {
    for (int number = 0; const Row row : rows) {
      for (int i = 0; i < row.count; ++i)
        visit(number, pattern.column(row, i), pattern.entry(row, i));
      ++number;
    }
  };

  Index result = {.rows = std::vector<Row>(columns), .pairs = pairs, .mapped = true};
  for_each_pair([&](int /*row*/, int column, int /*entry*/) { ++result.rows[column].count; });
  for (int first = 0; Row& row : result.rows) {
    row.first_slot = row.first_entry = first;
    result.longest = std::max(result.longest, row.count);
    first += std::exchange(row.count, 0);
  }
  result.slots.resize(2 * int64_t{pairs});
  for_each_pair([&](int row, int column, int entry) {
    const int64_t slot = result.rows[column].first_slot + result.rows[column].count++;
    result.slots[slot] = row;
    result.slots[pairs + slot] = entry;
  });
  return result;
}

void PlacedIndex::AddStep(Program& program, Part some, int64_t pair_bytes,
                          std::function<Operation(Part)> make) const {
  constexpr int64_t kLeastBytes = 64;
  const std::span<const Row> own = std::span(index->rows).subspan(some.begin, some.size());
  const auto cost = [own, bytes = std::max(pair_bytes, kLeastBytes)](int64_t units) {
    if (units == 0) return 0.0;
    const int64_t entries = own[units - 1].first_entry + own[units - 1].count - own[0].first_entry;
    return static_cast<double>(entries + units) * static_cast<double>(bytes);
  };
  program.Add(some.size(), cost, [first = some.begin, make = std::move(make)](Part part) {
    return make({first + part.begin, first + part.end});
  });
}

}  // namespace winnow::ops

#pragma once

#include <vector>

#include "server/engine/operators/program.h"

namespace winnow::ops {

// A Pattern in host memory.
struct Index {
  std::vector<Row> rows;
  std::vector<int> slots;  // The columns and then, if `mapped`, the entries.
  int pairs = 0;
  int longest = 0;  // Of the rows.
  bool mapped = false;

  Pattern On(const Row* row_data, const int* slot_data) const {
    return {row_data, slot_data, mapped ? slot_data + pairs : nullptr};
  }
  Pattern view() const { return On(rows.data(), slots.data()); }

  int64_t host_bytes() const {
    return std::span(rows).size_bytes() + std::span(slots).size_bytes();
  }

  // The same pairs with rows and columns exchanged. Each new row is in order of the old rows.
  Index Transposed(int64_t columns) const;
};

// An Index among a program's operands.
struct PlacedIndex {
  static constexpr int kPages = 2;

  const Index* index;
  Operand rows;
  Operand slots;

  static PlacedIndex Of(Program& program, const Index& index) {
    return {&index, program.In(index.rows), program.In(index.slots)};
  }
  // One that a stored object has in its pages, from `first_page` on.
  template <typename T>
  static PlacedIndex Of(Program& program, const Index& index, const Found<T>& owner,
                        int first_page) {
    return {&index, program.In(owner, first_page), program.In(owner, first_page + 1)};
  }

  Pattern pattern() const { return index->On(rows, slots); }
  // Adds a step over its rows, or over some, which reads this many bytes for each pair.
  void AddStep(Program& program, int64_t pair_bytes, std::function<Operation(Part)> make) const {
    AddStep(program, {0, std::ssize(index->rows)}, pair_bytes, std::move(make));
  }
  void AddStep(Program& program, Part some, int64_t pair_bytes,
               std::function<Operation(Part)> make) const;
};

}  // namespace winnow::ops

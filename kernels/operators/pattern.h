// Which (row, column) pairs of a sparse matrix exist. The matrices of a batch are one pattern, with
// their rows, and their columns, numbered one after another.
#pragma once

#include <cstdint>

namespace winnow {

struct Row {
  int first_slot;   // In `columns` and `entries`. Rows may share their slots.
  int first_entry;  // Of values. It never falls from one row to the next.
  int count;
};

struct Pattern {
  const Row* rows = nullptr;
  const int* columns = nullptr;
  const int* entries = nullptr;  // Null if each row's values lie together, in order.

  // The column of a row's `i`-th pair, and the index of its value.
  constexpr int column(Row row, int i) const { return columns[row.first_slot + i]; }
  constexpr int entry(Row row, int i) const {
    return entries == nullptr ? row.first_entry + i : entries[row.first_slot + i];
  }
};

// Pairs that attention leaves out, although its pattern has them. Zero masks.
struct Masks {
  const uint8_t* padding = nullptr;  // [batch, keys], or null.
  const uint8_t* pairs = nullptr;    // [queries, keys], or null.
  int heads = 1;
  int queries = 1;
  int keys = 1;

  // Each is indexed by the columns of the row's matrix.
  struct OfRow {
    const uint8_t* padding;
    const uint8_t* pairs;
    int first_column;

    constexpr bool keeps(int column) const {
      return (padding == nullptr || padding[column - first_column] != 0) &&
             (pairs == nullptr || pairs[column - first_column] != 0);
    }
  };

  constexpr OfRow of(int row) const {
    const int matrix = row / queries;
    return {padding == nullptr ? nullptr : padding + int64_t{matrix / heads} * keys,
            pairs == nullptr ? nullptr : pairs + int64_t{row % queries} * keys, matrix * keys};
  }
};

}  // namespace winnow

#include "server/engine/operators/layout.h"

namespace winnow::ops {
namespace {

absl::StatusOr<Layout> Begin(const Caller& caller, const Shape& leading, int64_t queries,
                             int64_t keys, const Shape& entries) {
  Layout layout;
  layout.leading = leading;
  layout.queries = queries;
  layout.keys = keys;
  layout.entries = entries;
  const int64_t batch = Product(leading);
  const int64_t most = kMaxCount / std::max<int64_t>(batch, 1);
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of matrices", batch, 0, kMaxCount));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of queries", queries, 0, most));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of keys", keys, 0, most));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the last dimension of the pattern", entries.back(), 0,
                 kMaxCount / std::max<int64_t>(Product(WithoutLast(entries)), 1)));
  WINNOW_RETURN_IF_ERROR(caller.TakeRoom(
      "the pattern", batch * (queries + keys) * int64_t{sizeof(Row)} + 4 * Product(entries)));
  // Transposing it takes a column and an entry for each pair.
  WINNOW_RETURN_IF_ERROR(caller.memory().Add(8 * Product(entries)));
  layout.by_query.rows.reserve(batch * queries);
  return layout;
}

// Checks indices from `begin` to `end`, and notes them as the columns of a matrix.
absl::Status TakeColumns(const Indices& indices, absl::string_view field, int64_t begin,
                         int64_t end, int64_t matrix, Layout& layout) {
  for (int64_t i = begin; i < end; ++i) {
    const int64_t key = indices[i];
    if (key < 0 || key >= layout.keys) {
      return CheckRange(indices.Name(field, i), key, 0, layout.keys - 1);
    }
    layout.by_query.slots[i] = static_cast<int>(matrix * layout.keys + key);
  }
  return absl::OkStatus();
}

void AddRow(Index& index, int64_t first_slot, int64_t first_entry, int64_t count) {
  index.rows.push_back(
      {static_cast<int>(first_slot), static_cast<int>(first_entry), static_cast<int>(count)});
  index.pairs += static_cast<int>(count);
  index.longest = std::max(index.longest, static_cast<int>(count));
}

absl::StatusOr<Layout> ParseFixed(Caller& caller, const InputPattern& pattern, const Shape& queries,
                                  int64_t keys) {
  const InputTensor topk = pattern.topk.value_or(InputTensor());
  const InputTensor groups = pattern.groups.value_or(InputTensor());
  std::optional<Indices> chosen;
  if (pattern.groups) {
    WINNOW_ASSIGN_OR_RETURN(chosen,
                            caller.ReadIndices(groups, "groups", queries, "[..., queries]"));
  }
  WINNOW_ASSIGN_OR_RETURN(
      const Indices indices,
      chosen ? caller.ReadIndices(topk, "topk", With(WithoutLast(ShapeOf(groups)), {kAny, kAny}),
                                  "[..., clusters, n]")
             : caller.ReadIndices(topk, "topk", With(queries, {kAny}), "[..., queries, n]"));
  const Shape shape = ShapeOf(topk);
  const Shape leading = WithoutLast(shape, 2);
  const int64_t lists = shape.end()[-2];
  const int64_t n = shape.back();
  const int64_t rows = chosen ? ShapeOf(groups).back() : lists;
  WINNOW_RETURN_IF_ERROR(CheckRange("the size of topk", indices.size(), 0, kMaxCount));
  WINNOW_ASSIGN_OR_RETURN(Layout layout,
                          Begin(caller, leading, rows, keys, With(leading, {rows, n})));

  layout.by_query.slots.resize(indices.size());
  for (int64_t matrix = 0, batch = Product(leading); matrix < batch; ++matrix) {
    WINNOW_RETURN_IF_ERROR(
        TakeColumns(indices, "topk", matrix * lists * n, (matrix + 1) * lists * n, matrix, layout));
    for (int64_t row = matrix * rows; row < (matrix + 1) * rows; ++row) {
      const int64_t list = chosen ? (*chosen)[row] : row - matrix * rows;
      const bool known = list >= 0 && list < lists;
      AddRow(layout.by_query, known ? (matrix * lists + list) * n : 0, row * n, known ? n : 0);
    }
  }
  if (layout.by_query.pairs > 0) layout.picks = static_cast<int>(n);
  return layout;
}

absl::StatusOr<Layout> ParseCsr(Caller& caller, const InputPattern& pattern, const Shape& queries,
                                int64_t keys) {
  const InputTensor given_offsets = pattern.offsets.value_or(InputTensor());
  const InputTensor given_columns = pattern.columns.value_or(InputTensor());
  Shape shape = queries;
  if (shape.back() != kAny) ++shape.back();
  WINNOW_ASSIGN_OR_RETURN(const Indices offsets, caller.ReadIndices(given_offsets, "offsets", shape,
                                                                    "[..., queries + 1]"));
  const Shape leading = WithoutLast(ShapeOf(given_offsets));
  const int64_t rows = ShapeOf(given_offsets).back() - 1;
  WINNOW_RETURN_IF_ERROR(CheckRange("the last dimension of offsets", rows + 1, 1, kMaxCount));
  WINNOW_ASSIGN_OR_RETURN(
      const Indices columns,
      caller.ReadIndices(given_columns, "columns", With(leading, {kAny}), "[..., n]"));
  const Shape entries = ShapeOf(given_columns);
  const int64_t n = entries.back();
  WINNOW_ASSIGN_OR_RETURN(Layout layout, Begin(caller, leading, rows, keys, entries));
  WINNOW_ASSIGN_OR_RETURN(const std::vector<int> starts, Narrow(offsets, "offsets", n));

  layout.by_query.slots.resize(columns.size());
  for (int64_t matrix = 0, batch = Product(leading); matrix < batch; ++matrix) {
    for (int64_t i = matrix * (rows + 1), end = i + rows; i < end; ++i) {
      WINNOW_RETURN_IF_ERROR(CheckRising(offsets, i + 1));
      const int64_t first = matrix * n + starts[i];
      const int count = starts[i + 1] - starts[i];
      WINNOW_RETURN_IF_ERROR(TakeColumns(columns, "columns", first, first + count, matrix, layout));
      AddRow(layout.by_query, first, first, count);
    }
  }
  return layout;
}

}  // namespace

absl::StatusOr<std::vector<int>> Narrow(const Indices& indices, absl::string_view field,
                                        int64_t most) {
  most = std::min(most, kMaxCount);
  std::vector<int> values(indices.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t value = indices[i];
    if (value < 0 || value > most) return CheckRange(indices.Name(field, i), value, 0, most);
    values[i] = static_cast<int>(value);
  }
  return values;
}

absl::Status CheckRising(const Indices& offsets, int64_t i) {
  if (offsets[i] >= offsets[i - 1]) return absl::OkStatus();
  return Invalid("%s is %d, and must be at least the one before it, %d", offsets.Name("offsets", i),
                 offsets[i], offsets[i - 1]);
}

absl::StatusOr<Layout> ParsePattern(Caller& caller, const InputPattern& pattern,
                                    const Shape& queries, int64_t keys) {
  if (pattern.fixed() == pattern.csr() || !pattern.handle.empty()) {
    return Invalid("a pattern must have just one of these: topk, offsets and columns, or a handle");
  }
  WINNOW_ASSIGN_OR_RETURN(Layout layout,
                          (pattern.csr() ? ParseCsr : ParseFixed)(caller, pattern, queries, keys));
  const std::span<const Row> rows = layout.by_query.rows;
  const auto keys_of = [&](const Row& row) {
    return std::span(layout.by_query.slots).subspan(row.first_slot, row.count);
  };
  layout.sorted = std::ranges::all_of(rows, std::ranges::is_sorted, keys_of);
  layout.tiled = layout.queries >= SparseAttentionParams::kTileRows &&
                 std::ranges::all_of(rows, [&](const Row& row) {
                   const int64_t in_tile =
                       (&row - rows.data()) % layout.queries % SparseAttentionParams::kTileRows;
                   return std::ranges::equal(keys_of(row), keys_of(*(&row - in_tile)));
                 });
  return layout;
}

absl::StatusOr<Layout> ParseGroups(Caller& caller, const InputTensor& groups, const Shape& queries,
                                   int64_t clusters) {
  WINNOW_ASSIGN_OR_RETURN(const Indices chosen,
                          caller.ReadIndices(groups, "groups", queries, "[..., queries]"));
  const Shape shape = ShapeOf(groups);
  WINNOW_ASSIGN_OR_RETURN(Layout layout,
                          Begin(caller, WithoutLast(shape), shape.back(), clusters, shape));
  Index& index = layout.by_query;
  for (int64_t row = 0; row < chosen.size(); ++row) {
    const bool known = chosen[row] >= 0 && chosen[row] < clusters;
    if (known)
      index.slots.push_back(static_cast<int>(row / layout.queries * clusters + chosen[row]));
    AddRow(index, index.pairs, index.pairs, known ? 1 : 0);
  }
  index.mapped = true;
  index.slots.resize(2 * int64_t{index.pairs});
  std::copy_n(index.slots.begin(), index.pairs, index.slots.begin() + index.pairs);
  return layout;
}

}  // namespace winnow::ops

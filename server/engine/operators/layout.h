// From a request's indices to a checked pattern.
#pragma once

#include "server/engine/operators/index.h"
#include "server/engine/operators/shapes.h"

namespace winnow::ops {

// Which keys each query is paired with, as the caller gave it: topk, perhaps with groups; or
// offsets and columns; or a stored pattern's handle.
struct InputPattern {
  bool fixed() const { return topk || groups; }
  bool csr() const { return offsets || columns; }

  std::optional<InputTensor> topk;
  std::optional<InputTensor> groups;
  std::optional<InputTensor> offsets;
  std::optional<InputTensor> columns;
  absl::string_view handle;
};

struct Layout final : StoredInfo {
  Shape leading;
  int64_t queries = 0;
  int64_t keys = 0;
  Shape entries;
  int picks = 0;        // As in SddmmParams.
  bool sorted = false;  // Whether no query's keys ever fall.
  bool tiled = false;   // As in SparseAttentionParams.
  Index by_query;
  Index by_key;  // Empty until IndexKeys().

  int64_t host_bytes() const override { return by_query.host_bytes() + by_key.host_bytes(); }
  void IndexKeys() { by_key = by_query.Transposed(Product(leading) * keys); }
  // Whether some entries belong to no query.
  bool has_gaps() const { return by_query.pairs < Product(entries); }
};

// In these, `queries` is the shape [leading..., queries], with kAny where the tensors may decide.
absl::StatusOr<Layout> ParsePattern(Caller& caller, const InputPattern& pattern,
                                    const Shape& queries, int64_t keys);
// Pairs each query with its group, as a key. The entry is that key's number too.
absl::StatusOr<Layout> ParseGroups(Caller& caller, const InputTensor& groups, const Shape& queries,
                                   int64_t clusters);

// The values, each of which must be from 0 to `most`.
absl::StatusOr<std::vector<int>> Narrow(const Indices& indices, absl::string_view field,
                                        int64_t most);
absl::Status CheckRising(const Indices& offsets, int64_t i);

}  // namespace winnow::ops

#pragma once

#include <list>
#include <optional>

#include "server/engine/operators/layout.h"

namespace winnow::ops {

// A number for each of a pattern's entries.
struct PerEntry {
  Operand data;
  DType dtype;

  Values values() const { return {data, dtype}; }
};

// A pattern within a program, sent or stored, and the two products that are made of it.
class Pairs {
 public:
  // `queries` and `keys` are as in ParsePattern().
  static absl::StatusOr<Pairs> Of(Caller& caller, Program& program, const InputPattern& pattern,
                                  const Shape& queries, int64_t keys);
  Pairs(Program& program, Layout layout);

  const Layout& layout() const { return *layout_; }
  const PlacedIndex& by_query() const { return by_query_; }
  const PlacedIndex& by_key();

  // A result with a number per entry, zero for those that no query has.
  PerEntry Out(Output& output, const std::string& field, DType dtype) const;
  // Room for them, in the type that arithmetic on `dtype` is done in.
  PerEntry Scratch(DType dtype) const;

  // Whether a query's pairs, at this many bytes each, are too much for one thread. The products
  // below cut such a row into pieces.
  bool HasHugeRow(int64_t pair_bytes) const;

  // products = a[query] . b[key], where those are rows like `like`'s.
  void Dots(const Matrices& like, Operand a, Operand b, PerEntry products) const;
  // y[query] = the sum of weight * x[key]
  void SumKeys(const Matrices& like, PerEntry weights, Operand x, Operand y) const;
  // y[key] = factors[key] * the sum of weight * x[query]
  void SumQueries(const Matrices& like, PerEntry weights, Operand x, Operand y,
                  Operand factors = {});

 private:
  Pairs(Program& program, const Found<Layout>& stored);
  void Sum(const PlacedIndex& index, const Matrices& like, PerEntry weights, Operand x, Operand y,
           Operand factors) const;
  // The row, as about as many rows as each of those has pairs.
  PlacedIndex Cut(const PlacedIndex& index, Row row) const;
  // One row, with the columns from 0 to before `count`.
  PlacedIndex Span(int count) const;

  Program* program_;
  std::shared_ptr<Layout> sent_;
  std::shared_ptr<const Layout> layout_;
  PlacedIndex by_query_;
  std::optional<PlacedIndex> by_key_;
  mutable std::list<Index> derived_;  // By those two.
};

}  // namespace winnow::ops

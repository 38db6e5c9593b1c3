#include "server/engine/operators/pairs.h"

#include <cmath>
#include <numeric>

namespace winnow::ops {
namespace {

bool IsHuge(int pairs, int64_t pair_bytes) { return pairs > 16 && pairs * pair_bytes > 64 << 20; }

// No fewer than the row has pieces.
int PieceLength(int pairs) { return static_cast<int>(std::ceil(std::sqrt(pairs))); }

// Calls `usual(Part)` for each run of rows that are not huge, and `huge(number)` for the others.
void ForRows(const Index& index, int64_t pair_bytes, const auto& usual, const auto& huge) {
  const int64_t end = std::ssize(index.rows);
  int64_t begin = 0;
  for (int64_t number = 0; number < end && IsHuge(index.longest, pair_bytes); ++number) {
    if (!IsHuge(index.rows[number].count, pair_bytes)) continue;
    usual(Part{std::exchange(begin, number + 1), number});
    huge(number);
  }
  usual(Part{begin, end});
}

}  // namespace

absl::StatusOr<Pairs> Pairs::Of(Caller& caller, Program& program, const InputPattern& pattern,
                                const Shape& queries, int64_t keys) {
  if (pattern.handle.empty() || pattern.fixed() || pattern.csr()) {
    WINNOW_ASSIGN_OR_RETURN(Layout layout, ParsePattern(caller, pattern, queries, keys));
    return Pairs(program, std::move(layout));
  }
  WINNOW_ASSIGN_OR_RETURN(const auto stored, caller.Find<Layout>(pattern.handle, "pattern"));
  const Layout& layout = *stored.about;
  WINNOW_RETURN_IF_ERROR(CheckShape(With(layout.leading, {layout.queries, layout.keys}), "pattern",
                                    With(queries, {keys}), "[..., queries, keys]"));
  return Pairs(program, stored);
}

Pairs::Pairs(Program& program, Layout layout)
    : program_(&program),
      sent_(std::make_shared<Layout>(std::move(layout))),
      layout_(sent_),
      by_query_(PlacedIndex::Of(program, sent_->by_query)) {}

Pairs::Pairs(Program& program, const Found<Layout>& stored)
    : program_(&program),
      layout_(stored.about),
      by_query_(PlacedIndex::Of(program, layout_->by_query, stored, 0)),
      by_key_(PlacedIndex::Of(program, layout_->by_key, stored, PlacedIndex::kPages)) {}

const PlacedIndex& Pairs::by_key() {
  if (!by_key_) {
    sent_->IndexKeys();
    by_key_ = PlacedIndex::Of(*program_, sent_->by_key);
  }
  return *by_key_;
}

PerEntry Pairs::Out(Output& output, const std::string& field, DType dtype) const {
  const Operand data = program_->Out(output, field, dtype, layout_->entries);
  if (layout_->has_gaps()) program_->Zero(data);
  return {data, dtype};
}

PerEntry Pairs::Scratch(DType dtype) const {
  return {program_->Scratch(Product(layout_->entries) * SizeOf(WideOf(dtype))), WideOf(dtype)};
}

bool Pairs::HasHugeRow(int64_t pair_bytes) const {
  return IsHuge(layout_->by_query.longest, pair_bytes);
}

void Pairs::Dots(const Matrices& like, Operand a, Operand b, PerEntry products) const {
  const int64_t bytes = like.dim * SizeOf(like.dtype);
  const auto usual = [&](Part some) {
    by_query_.AddStep(*program_, some, bytes,
                      [=, index = by_query_, picks = layout_->picks](Part rows) {
                        return SddmmParams{rows, index.pattern(),   like.dtype, a,
                                           b,    products.values(), like.dim,   picks};
                      });
  };
  ForRows(*by_query_.index, bytes, usual, [&](int64_t number) {
    const PlacedIndex pieces = Cut(by_query_, by_query_.index->rows[number]);
    pieces.AddStep(*program_, bytes, [=](Part rows) {
      return SddmmParams{.rows = rows,
                         .pattern = pieces.pattern(),
                         .dtype = like.dtype,
                         .a = Address{a} + number * bytes,
                         .b = b,
                         .products = products.values(),
                         .dim = like.dim,
                         .one_a = true};
    });
  });
}

void Pairs::SumKeys(const Matrices& like, PerEntry weights, Operand x, Operand y) const {
  Sum(by_query_, like, weights, x, y, {});
}

void Pairs::SumQueries(const Matrices& like, PerEntry weights, Operand x, Operand y,
                       Operand factors) {
  Sum(by_key(), like, weights, x, y, factors);
}

void Pairs::Sum(const PlacedIndex& index, const Matrices& like, PerEntry weights, Operand x,
                Operand y, Operand factors) const {
  const DType dtype = like.dtype;
  const int dim = like.dim;
  if (dim == 0) return;
  const int64_t bytes = dim * SizeOf(dtype);
  const auto usual = [&](Part some) {
    index.AddStep(*program_, some, bytes, [=](Part rows) {
      return SpmmParams{rows, index.pattern(), dtype, weights.values(), {factors, dtype},
                        x,    {y, dtype},      dim};
    });
  };

  // Each piece of a huge row is summed in the wide type, and then those sums are.
  const DType wide = WideOf(dtype);
  const int64_t wide_bytes = dim * SizeOf(wide);
  const int longest = index.index->longest;
  const Operand sums =
      IsHuge(longest, bytes) ? program_->Scratch(PieceLength(longest) * wide_bytes) : Operand();
  ForRows(*index.index, bytes, usual, [&](int64_t number) {
    const PlacedIndex pieces = Cut(index, index.index->rows[number]);
    pieces.AddStep(*program_, bytes, [=](Part rows) {
      return SpmmParams{rows, pieces.pattern(), dtype, weights.values(), {}, x, {sums, wide}, dim};
    });
    const PlacedIndex all = Span(static_cast<int>(pieces.index->rows.size()));
    all.AddStep(*program_, wide_bytes, [=](Part row) {
      const Address factor =
          factors.bytes() == 0 ? nullptr : Address{factors} + number * SizeOf(dtype);
      return SpmmParams{
          row, all.pattern(), wide, {}, {factor, dtype}, sums, {Address{y} + number * bytes, dtype},
          dim};
    });
  });
}

PlacedIndex Pairs::Cut(const PlacedIndex& index, Row row) const {
  Index& pieces =
      derived_.emplace_back(Index{.pairs = index.index->pairs, .mapped = index.index->mapped});
  const int length = PieceLength(row.count);
  for (int done = 0; done < row.count; done += pieces.rows.back().count) {
    pieces.rows.push_back(
        {row.first_slot + done, row.first_entry + done, std::min(length, row.count - done)});
  }
  return {&pieces, program_->In(pieces.rows), index.slots};
}

PlacedIndex Pairs::Span(int count) const {
  Index& row = derived_.emplace_back(
      Index{.rows = {{0, 0, count}}, .slots = std::vector<int>(count), .pairs = count});
  std::iota(row.slots.begin(), row.slots.end(), 0);
  return PlacedIndex::Of(*program_, row);
}

}  // namespace winnow::ops

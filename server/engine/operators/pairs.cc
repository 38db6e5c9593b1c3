#include "server/engine/operators/pairs.h"

namespace winnow::ops {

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

void Pairs::Dots(const Matrices& like, Operand a, Operand b, PerEntry products) const {
  by_query_.AddStep(*program_, like.dim * SizeOf(like.dtype),
                    [=, index = by_query_, picks = layout_->picks](Part rows) {
                      return SddmmParams{rows, index.pattern(),   like.dtype, a,
                                         b,    products.values(), like.dim,   picks};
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
  if (like.dim == 0) return;
  index.AddStep(*program_, like.dim * SizeOf(like.dtype), [=](Part rows) {
    return SpmmParams{rows, index.pattern(), like.dtype, weights.values(), factors, x, y, like.dim};
  });
}

}  // namespace winnow::ops

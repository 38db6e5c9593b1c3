#include <cmath>

#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"

namespace winnow::ops {
namespace {

// The inputs within a program, and the steps that both directions share.
class Attention {
 public:
  explicit Attention(Program& program) : program_(program) {}

  absl::Status Take(Caller& caller, const AttentionInputs& in) {
    WINNOW_RETURN_IF_ERROR(CheckFloats(in.q, "q"));
    WINNOW_RETURN_IF_ERROR(CheckShape(in.q, "q", Shape(4, kAny), "[batch, heads, queries, dim]"));
    WINNOW_RETURN_IF_ERROR(CheckRange("the last dimension of q", in.q.shape[3], 1, kMaxDim));
    WINNOW_ASSIGN_OR_RETURN(queries, Matrices::Of(in.q, "q", ""));
    const auto& [dtype, leading, rows, dim] = queries;
    WINNOW_RETURN_IF_ERROR(
        CheckOperand(in.k, "k", dtype, With(leading, {kAny, dim}), "[batch, heads, keys, dim]"));
    const int64_t keys = in.k.shape[2];
    WINNOW_RETURN_IF_ERROR(CheckOperand(in.v, "v", dtype, With(leading, {keys, kAny}),
                                        "[batch, heads, keys, value_dim]"));
    WINNOW_ASSIGN_OR_RETURN(values, Matrices::Of(in.v, "v", ""));
    WINNOW_ASSIGN_OR_RETURN(pairs,
                            Pairs::Of(caller, program_, in.pattern, With(leading, {rows}), keys));
    if (in.key_padding_mask) {
      WINNOW_ASSIGN_OR_RETURN(padding_, TakeMask(caller, *in.key_padding_mask, "key_padding_mask",
                                                 {leading[0], keys}, "[batch, keys]"));
    }
    if (in.attn_mask) {
      WINNOW_ASSIGN_OR_RETURN(
          mask_, TakeMask(caller, *in.attn_mask, "attn_mask", {rows, keys}, "[queries, keys]"));
    }
    q = program_.In(in.q, "q");
    k = program_.In(in.k, "k");
    v = program_.In(in.v, "v");
    return absl::OkStatus();
  }

  Shape output_shape() const { return With(queries.leading, {queries.rows, values.dim}); }

  bool CanFuse() const {
    return SparseAttentionParams::Suits(queries.dtype, queries.dim, values.dim) &&
           !pairs->HasHugeRow(pair_bytes());
  }

  void AddFused(Operand output) const {
    pairs->by_query().AddStep(program_, pair_bytes(), [=, this](Part rows) {
      return SparseAttentionParams{rows,
                                   pairs->by_query().pattern(),
                                   masks(),
                                   queries.dtype,
                                   q,
                                   k,
                                   v,
                                   output,
                                   queries.dim,
                                   values.dim,
                                   scale(),
                                   sorted_density(),
                                   pairs->layout().tiled};
    });
  }

  // In the wide type, since rounding them would cost the probabilities their accuracy.
  PerEntry AddProducts() const {
    const PerEntry products = pairs->Scratch(queries.dtype);
    pairs->Dots(queries, q, k, products);
    return products;
  }

  void AddSoftmax(PerEntry products, PerEntry probabilities) const {
    pairs->by_query().AddStep(program_, 0, [=, this](Part part) {
      return SoftmaxParams{.rows = rows(part),
                           .x = products.values(),
                           .y = probabilities.values(),
                           .scale = scale(),
                           .masks = masks()};
    });
  }

  // Turns the gradient of the probabilities into that of the products.
  void AddSoftmaxBackward(PerEntry probabilities, PerEntry grad) const {
    pairs->by_query().AddStep(program_, 0, [=, this](Part part) {
      return SoftmaxBackwardParams{rows(part), grad.dtype, probabilities.data,
                                   grad.data,  grad.data,  scale()};
    });
  }

  Matrices queries;
  Matrices values;
  std::optional<Pairs> pairs;
  Operand q;
  Operand k;
  Operand v;

 private:
  absl::StatusOr<Operand> TakeMask(Caller& caller, const InputTensor& mask,
                                   const std::string& field, const Shape& shape,
                                   absl::string_view meaning) {
    WINNOW_RETURN_IF_ERROR(CheckOperand(mask, field));
    WINNOW_RETURN_IF_ERROR(CheckShape(mask, field, shape, meaning));
    if (DTypeOf(mask) == DType::kUInt8) return program_.In(mask, field);
    WINNOW_ASSIGN_OR_RETURN(flags_.emplace_back(), caller.ReadFlags(mask, field));
    return program_.In(flags_.back());
  }

  int64_t pair_bytes() const { return int64_t{queries.dim + values.dim} * SizeOf(queries.dtype); }
  double scale() const { return 1 / std::sqrt(queries.dim); }
  double sorted_density() const {
    const Layout& layout = pairs->layout();
    const double all = static_cast<double>(layout.by_query.rows.size() * layout.keys);
    return layout.sorted ? layout.by_query.pairs / std::max(all, 1.0) : 0;
  }
  Masks masks() const {
    return {padding_, mask_, static_cast<int>(queries.leading[1]), static_cast<int>(queries.rows),
            static_cast<int>(values.rows)};
  }
  SoftmaxRows rows(Part part) const {
    const Index& index = pairs->layout().by_query;
    return {part, pairs->by_query().pattern(), index.pairs / static_cast<int>(index.rows.size())};
  }

  Program& program_;
  std::deque<std::vector<uint8_t>> flags_;
  Operand padding_;
  Operand mask_;
};

}  // namespace

absl::Status SparseAttention(Caller& caller, const AttentionInputs& inputs, Output& result,
                             Output* scores, Output* probabilities) {
  Program program(caller, caller.keep());
  Attention in(program);
  WINNOW_RETURN_IF_ERROR(in.Take(caller, inputs));
  const Pairs& pairs = *in.pairs;
  const DType dtype = in.queries.dtype;
  const Operand output = program.Out(result, "output", dtype, in.output_shape());
  if (scores != nullptr) {
    pairs.Dots(in.queries, in.q, in.k, pairs.Out(*scores, "scores", dtype));
  }
  if (probabilities == nullptr && in.CanFuse()) {
    if (output.bytes() > 0) in.AddFused(output);
    return program.Run();
  }

  const PerEntry weights = in.AddProducts();
  if (probabilities != nullptr) {
    in.AddSoftmax(weights, pairs.Out(*probabilities, "probabilities", dtype));
  }
  in.AddSoftmax(weights, weights);
  pairs.SumKeys(in.values, weights, in.v, output);
  return program.Run();
}

absl::Status SparseAttentionBackward(Caller& caller, const AttentionInputs& inputs,
                                     const InputTensor& grad, Output& grad_q, Output& grad_k,
                                     Output& grad_v) {
  Program program(caller, caller.keep());
  Attention in(program);
  WINNOW_RETURN_IF_ERROR(in.Take(caller, inputs));
  Pairs& pairs = *in.pairs;
  const DType dtype = in.queries.dtype;
  WINNOW_RETURN_IF_ERROR(
      CheckOperand(grad, "grad", dtype, in.output_shape(), "[batch, heads, queries, value_dim]"));
  const Operand grad_output = program.In(grad, "grad");
  const auto out = [&](Output& result, const std::string& field, const InputTensor& like) {
    return program.Out(result, field, dtype, ShapeOf(like));
  };

  const PerEntry weights = in.AddProducts();
  const PerEntry slopes = pairs.Scratch(dtype);
  in.AddSoftmax(weights, weights);
  pairs.Dots(in.values, grad_output, in.v, slopes);
  in.AddSoftmaxBackward(weights, slopes);
  pairs.SumKeys(in.queries, slopes, in.k, out(grad_q, "grad_q", inputs.q));
  pairs.SumQueries(in.queries, slopes, in.q, out(grad_k, "grad_k", inputs.k));
  pairs.SumQueries(in.values, weights, grad_output, out(grad_v, "grad_v", inputs.v));
  return program.Run();
}

}  // namespace winnow::ops

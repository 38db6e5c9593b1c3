#include "server/engine/operators.h"

#include <limits>
#include <numeric>

#include "server/engine/operands.h"

namespace winnow {
namespace {

constexpr int64_t kMaxIndex = std::numeric_limits<int>::max() - 1;

// The tensor's values, each of which must be from 0 to `most`.
absl::StatusOr<std::vector<int>> ReadIndices(const v1::Tensor& tensor, const std::string& field,
                                             int64_t most) {
  WINNOW_RETURN_IF_ERROR(CheckIndices(tensor, field));
  const Indices indices(tensor);
  most = std::min(most, kMaxIndex);
  std::vector<int> values(indices.size());
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t value = indices[i];
    if (value < 0 || value > most) return CheckRange(indices.Name(field, i), value, 0, most);
    values[i] = static_cast<int>(value);
  }
  return values;
}

Shape With(Shape shape, std::initializer_list<int64_t> more) {
  shape.insert(shape.end(), more);
  return shape;
}

// Where each segment's results will start, and then their number.
absl::StatusOr<std::vector<int>> ResultOffsets(std::span<const int> offsets, const v1::Tensor& k) {
  const int64_t segments = std::ssize(offsets) - 1;
  WINNOW_RETURN_IF_ERROR(CheckIndices(k, "k"));
  const Indices counts(k);
  if (counts.size() != 1) WINNOW_RETURN_IF_ERROR(CheckShape(k, "k", {segments}, "[segments]"));
  std::vector<int> results = {0};
  for (int64_t i = 0; i < segments; ++i) {
    if (offsets[i + 1] < offsets[i]) {
      return Invalid("offsets[%d] is %d, and must be at least the one before it, %d", i + 1,
                     offsets[i + 1], offsets[i]);
    }
    const int64_t entry = counts.size() == 1 ? 0 : i;
    if (counts[entry] < 0) {
      return Invalid("%s is %d, and must be at least 0", counts.Name("k", entry), counts[entry]);
    }
    const int64_t count = std::min<int64_t>(counts[entry], offsets[i + 1] - offsets[i]);
    results.push_back(results.back() + static_cast<int>(count));
  }
  return results;
}

}  // namespace

absl::Status BlockMeans(State& state, const v1::BlockMeansRequest& request,
                        v1::BlockMeansResponse& response) {
  const v1::Tensor& keys = request.keys();
  WINNOW_RETURN_IF_ERROR(CheckFloats(keys, "keys"));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(keys, "keys", {kAny, kAny, kAny, kAny}, "[pages, block_size, heads, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckRange("the block size of keys", keys.shape(1), 1, kMaxIndex));
  WINNOW_ASSIGN_OR_RETURN(const auto table,
                          ReadIndices(request.block_table(), "block_table", keys.shape(0) - 1));
  WINNOW_RETURN_IF_ERROR(
      Allocate(*response.mutable_means(), "means", DTypeOf(keys),
               With(ShapeOf(request.block_table()), {keys.shape(2), keys.shape(3)}),
               state.options.max_request_bytes));

  BlockMeansParams params = {.dtype = DTypeOf(keys),
                             .blocks = std::ssize(table),
                             .block_size = keys.shape(1),
                             .width = keys.shape(2) * keys.shape(3)};
  Operands operands;
  operands.In(params.keys, keys);
  operands.In(params.table, table);
  operands.Out(params.means, *response.mutable_means());
  return operands.Run(state, params);
}

absl::Status SparseDotProduct(State& state, const v1::SparseDotProductRequest& request,
                              v1::SparseDotProductResponse& response) {
  const v1::Tensor& q = request.q();
  WINNOW_RETURN_IF_ERROR(CheckFloats(q, "q"));
  const int rank = std::max(2, q.shape_size());
  WINNOW_RETURN_IF_ERROR(CheckShape(q, "q", Shape(rank, kAny), "[..., queries, dim]"));
  const Shape leading(q.shape().begin(), q.shape().end() - 2);
  SparseDotProductParams params = {
      .dtype = DTypeOf(q),
      .batch = std::reduce(leading.begin(), leading.end(), int64_t{1}, std::multiplies()),
      .queries = q.shape(rank - 2),
      .dim = q.shape(rank - 1)};

  WINNOW_RETURN_IF_ERROR(CheckTensor(request.k(), "k", params.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(request.k(), "k", With(leading, {kAny, params.dim}), "[..., keys, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckShape(request.topk(), "topk", With(leading, {params.queries, kAny}),
                                    "[..., queries, n]"));
  params.keys = request.k().shape(rank - 2);
  params.picks = request.topk().shape(rank - 1);
  WINNOW_ASSIGN_OR_RETURN(const auto indices, ReadIndices(request.topk(), "topk", params.keys - 1));
  WINNOW_RETURN_IF_ERROR(Allocate(*response.mutable_products(), "products", params.dtype,
                                  ShapeOf(request.topk()), state.options.max_request_bytes));

  Operands operands;
  operands.In(params.q, q);
  operands.In(params.k, request.k());
  operands.In(params.indices, indices);
  operands.Out(params.products, *response.mutable_products());
  return operands.Run(state, params);
}

absl::Status TopK(State& state, const v1::TopKRequest& request, v1::TopKResponse& response) {
  const v1::Tensor& scores = request.scores();
  WINNOW_RETURN_IF_ERROR(CheckFloats(scores, "scores"));
  WINNOW_RETURN_IF_ERROR(CheckShape(scores, "scores", {kAny}, "[n]"));
  WINNOW_RETURN_IF_ERROR(CheckShape(request.offsets(), "offsets", {kAny}, "[segments + 1]"));
  WINNOW_ASSIGN_OR_RETURN(const auto offsets,
                          ReadIndices(request.offsets(), "offsets", scores.shape(0)));
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of offsets", std::ssize(offsets), 1, kMaxIndex));
  WINNOW_ASSIGN_OR_RETURN(const auto results, ResultOffsets(offsets, request.k()));

  TopKParams params = {.dtype = DTypeOf(scores),
                       .segments = static_cast<int>(offsets.size() - 1),
                       .results = results.back(),
                       .count = offsets.back(),
                       .sorted = !request.unsorted()};
  for (int i = 0; i < params.segments; ++i) {
    params.longest = std::max(params.longest, offsets[i + 1] - offsets[i]);
  }
  const int64_t limit = state.options.max_request_bytes;
  WINNOW_RETURN_IF_ERROR(
      Allocate(*response.mutable_values(), "values", params.dtype, {params.results}, limit));
  WINNOW_RETURN_IF_ERROR(
      Allocate(*response.mutable_indices(), "indices", DType::kInt32, {params.results}, limit));
  WINNOW_RETURN_IF_ERROR(Allocate(*response.mutable_offsets(), "offsets", DType::kInt32,
                                  {std::ssize(results)}, limit));
  std::ranges::copy(results, Elements<int>(*response.mutable_offsets()).begin());

  Operands operands;
  operands.In(params.scores, scores);
  operands.In(params.offsets, offsets);
  operands.In(params.result_offsets, results);
  operands.Out(params.values, *response.mutable_values());
  operands.Out(params.indices, *response.mutable_indices());
  operands.Scratch(params.scratch, params.scratch_bytes());
  return operands.Run(state, params);
}

}  // namespace winnow

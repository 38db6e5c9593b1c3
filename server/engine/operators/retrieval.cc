// The first and last stages of selection.
#include "server/engine/operators/layout.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {
namespace {

// Where each segment's results will start, and then their number.
absl::StatusOr<std::vector<int>> ResultOffsets(Caller& caller, const Indices& offsets,
                                               const InputTensor& k) {
  const int64_t segments = offsets.size() - 1;
  WINNOW_RETURN_IF_ERROR(CheckOperand(k, "k"));
  const bool shared = Product(ShapeOf(k)) == 1;
  WINNOW_ASSIGN_OR_RETURN(
      const Indices counts,
      caller.ReadIndices(k, "k", shared ? ShapeOf(k) : Shape{segments}, "[segments]"));
  std::vector<int> results = {0};
  for (int64_t i = 0; i < segments; ++i) {
    WINNOW_RETURN_IF_ERROR(CheckRising(offsets, i + 1));
    const int64_t entry = shared ? 0 : i;
    if (counts[entry] < 0) {
      return Invalid("%s is %d, and must be at least 0", counts.Name("k", entry), counts[entry]);
    }
    const int64_t count = std::min(counts[entry], offsets[i + 1] - offsets[i]);
    results.push_back(results.back() + static_cast<int>(count));
  }
  return results;
}

}  // namespace

absl::Status BlockMeans(Caller& caller, const InputTensor& keys, const InputTensor& block_table,
                        Output& result) {
  const Shape blocks = ShapeOf(block_table);
  WINNOW_RETURN_IF_ERROR(CheckFloats(keys, "keys"));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(keys, "keys", {kAny, kAny, kAny, kAny}, "[pages, block_size, heads, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckRange("the block size of keys", keys.shape[1], 1, kMaxCount));
  WINNOW_ASSIGN_OR_RETURN(const Indices indices,
                          caller.ReadIndices(block_table, "block_table", blocks, "any"));
  WINNOW_ASSIGN_OR_RETURN(const auto pages, Narrow(indices, "block_table", keys.shape[0] - 1));

  const DType dtype = DTypeOf(keys);
  const int64_t width = keys.shape[2] * keys.shape[3];
  const int64_t row_bytes = width * SizeOf(dtype);
  Program program(caller, caller.keep());
  const Operand data = program.In(keys, "keys");
  const Operand table = program.In(pages);
  const Operand means =
      program.Out(result, "means", dtype, With(blocks, {keys.shape[2], keys.shape[3]}));
  program.Add(width == 0 ? 0 : std::ssize(pages), Program::Each(keys.shape[1] * row_bytes),
              [&](Part part) {
                return BlockMeansParams{dtype,
                                        data,
                                        static_cast<const int*>(table) + part.begin,
                                        Address{means} + part.begin * row_bytes,
                                        part.size(),
                                        keys.shape[1],
                                        width};
              });
  return program.Run();
}

absl::Status TopK(Caller& caller, const InputTensor& scores, const InputTensor& segment_offsets,
                  const InputTensor& k, bool sorted, Output& best_values, Output& best_indices,
                  Output& best_offsets) {
  WINNOW_RETURN_IF_ERROR(CheckFloats(scores, "scores"));
  WINNOW_RETURN_IF_ERROR(CheckShape(scores, "scores", {kAny}, "[n]"));
  WINNOW_ASSIGN_OR_RETURN(const Indices given,
                          caller.ReadIndices(segment_offsets, "offsets", {kAny}, "[segments + 1]"));
  WINNOW_ASSIGN_OR_RETURN(const auto offsets, Narrow(given, "offsets", scores.shape[0]));
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of offsets", std::ssize(offsets), 1, kMaxCount));
  WINNOW_ASSIGN_OR_RETURN(const auto results, ResultOffsets(caller, given, k));

  TopKParams whole = {.dtype = DTypeOf(scores),
                      .segments = static_cast<int>(offsets.size() - 1),
                      .results = results.back(),
                      .count = offsets.back(),
                      .sorted = sorted};
  for (int i = 0; i < whole.segments; ++i) {
    whole.longest = std::max(whole.longest, offsets[i + 1] - offsets[i]);
  }

  Program program(caller, caller.keep());
  const Operand data = program.In(scores, "scores");
  const Operand starts = program.In(offsets);
  const Operand result_starts = program.In(results);
  const Operand scratch = program.Scratch(whole.scratch_bytes());
  const Shape shape = {whole.results};
  const Operand values = program.Out(best_values, "values", whole.dtype, shape);
  const Operand indices = program.Out(best_indices, "indices", DType::kInt32, shape);
  program.Return(result_starts, best_offsets, "offsets", DType::kInt32, {std::ssize(results)});

  // Selection takes several passes, and a segment a whole block of threads.
  const auto cost = [&](int64_t segments) { return 16.0 * offsets[segments] + 16384.0 * segments; };
  program.Add(whole.segments, cost, [&](Part part) {
    TopKParams params = whole;
    params.scores = data;
    params.offsets = static_cast<const int*>(starts) + part.begin;
    params.result_offsets = static_cast<const int*>(result_starts) + part.begin;
    params.values = values;
    params.indices = indices;
    params.scratch = scratch;
    params.segments = static_cast<int>(part.size());
    params.first_result = results[part.begin];
    params.results = results[part.end];
    return params;
  });
  return program.Run();
}

}  // namespace winnow::ops

// Stores a prompt, then decodes with sparse attention, in this process and on the CPU. For a GPU,
// the arrays would come from cudaMalloc and name its ordinal, and each call would take a stream.
#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include "winnow/paged.h"
#include "winnow/status_macros.h"

namespace {

namespace paged = winnow::paged;
using winnow::DType;

constexpr int kQHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kDim = 64;
constexpr int kPages = 320;
constexpr int kPrompt = 20'000;

// Memory, and the library's view of it.
template <typename T>
struct Owned {
  Owned(DType dtype, const paged::Array::Sizes& shape)
      : values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        array{.data = values.data(), .dtype = dtype, .shape = shape} {}

  std::vector<T> values;
  paged::Array array;
};

// Stands in for a model.
Owned<float> Activations(int tokens, int heads) {
  static std::mt19937 random;
  Owned<float> x(DType::kFloat32, {tokens, heads, kDim});
  std::ranges::generate(x.values, [] { return std::normal_distribution<float>()(random); });
  return x;
}

absl::Status Decode() {
  // The engine owns the pages, and decides which sequence has which. A model has these per layer.
  const paged::PageSpec spec = {.kv_heads = kKvHeads, .head_dim = kDim, .dtype = DType::kFloat32};
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, paged::Pages::Bytes(spec, kPages));
  const Owned<std::byte> memory(DType::kUInt8, {bytes});
  WINNOW_ASSIGN_OR_RETURN(
      const auto pages,
      paged::Pages::Allocate(spec, kPages, memory.array, /*channel_scales=*/std::nullopt));
  Owned<int> table(DType::kInt32, {1, kPages});
  std::iota(table.values.begin(), table.values.end(), 0);

  const paged::PlanOptions options = {
      .sequences = 1, .most_pages = kPages, .q_heads = kQHeads, .selection = {.budget = 1024}};
  const Owned<std::byte> plan_memory(DType::kUInt8, {paged::Plan::Bytes(options)});
  WINNOW_ASSIGN_OR_RETURN(const auto plan, paged::Plan::Create(pages, options, plan_memory.array));
  Owned<int> lengths(DType::kInt32, {1});
  Owned<int> query_starts(DType::kInt32, {2});
  const auto plan_for = [&](int new_tokens) {
    lengths.values[0] += query_starts.values[1] = new_tokens;
    return plan.Fill({table.array, lengths.array, query_starts.array});
  };

  WINNOW_RETURN_IF_ERROR(plan_for(kPrompt));
  WINNOW_RETURN_IF_ERROR(paged::Append(
      plan, pages, {Activations(kPrompt, kKvHeads).array, Activations(kPrompt, kKvHeads).array}));

  const Owned<float> out(DType::kFloat32, {1, kQHeads, kDim});
  const int64_t width = plan.ListWidth(paged::Listing::kTokens);
  const Owned<int> tokens(DType::kInt32, {1, kKvHeads, width});
  const Owned<float> weights(DType::kFloat32, {1, kKvHeads, width});
  const Owned<std::byte> workspace(DType::kUInt8,
                                   {plan.WorkspaceBytes(1, paged::Listing::kTokens)});
  for (int token = 0; token < 8; ++token) {
    const Owned<float> q = Activations(1, kQHeads);
    const Owned<float> k = Activations(1, kKvHeads);
    const Owned<float> v = Activations(1, kKvHeads);
    WINNOW_RETURN_IF_ERROR(plan_for(1));
    WINNOW_RETURN_IF_ERROR(paged::Step(plan, pages, {k.array, v.array},
                                       {.q = q.array,
                                        .out = out.array,
                                        .workspace = workspace.array,
                                        .tokens = tokens.array,
                                        .weights = weights.array}));
  }

  const auto read = std::ranges::count_if(tokens.values, [](int token) { return token >= 0; });
  std::cout << lengths.values[0] << " tokens; the last step read " << read / kKvHeads << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Decode();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}

// A Querier's reply: sized before its first launch, and completed after its last.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "server/engine/querier.h"

namespace winnow {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

absl::Status Querier::AllocateResult(int widest, int64_t limit_bytes) {
  const Geometry& g = geometry();
  const int64_t tokens = plan_.batch->tokens;
  Tensor& output = result_->output;
  Shape shape = {tokens, plan_.q_heads, g.value_dim};
  if (const std::optional<uint64_t> offset = call_->output_offset) {
    WINNOW_ASSIGN_OR_RETURN(const int64_t bytes,
                            Describe(output, "output", g.dtype, std::move(shape)));
    WINNOW_ASSIGN_OR_RETURN(output_, call_->region.Output(*offset, bytes));
  } else {
    WINNOW_RETURN_IF_ERROR(Allocate(output, "output", g.dtype, std::move(shape), limit_bytes));
    output_ = Elements(output).data();
  }
  WINNOW_RETURN_IF_ERROR(
      Allocate(result_->lse, "lse", DType::kFloat32, {tokens, plan_.q_heads}, limit_bytes));
  if (plan_.options->return_mass) {
    result_->mass = result_->lse;
    std::ranges::fill(Elements<float>(*result_->mass), -kInfinity);
  }
  if (std::ranges::any_of(plan_.selectors, &Selector::mass)) dropped_.resize(tokens * g.kv_heads);
  if (on_host()) misses_.resize(tokens * g.kv_heads);
  if (!plan_.options->return_blocks) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(Allocate(result_->blocks.emplace(), "blocks", DType::kInt32,
                                  {tokens, g.kv_heads, widest}, limit_bytes));
  std::ranges::fill(Elements<int>(*result_->blocks), -1);
  return absl::OkStatus();
}

absl::Status Querier::AllocateScores(int longest, int64_t limit_bytes) {
  const int64_t tokens = plan_.batch->tokens;
  WINNOW_RETURN_IF_ERROR(Allocate(scores_->scores, "scores", DType::kFloat32,
                                  {tokens, geometry().kv_heads, longest}, limit_bytes));
  std::ranges::fill(Elements<float>(scores_->scores), -kInfinity);
  return Allocate(scores_->counts, "counts", DType::kInt32, {tokens}, limit_bytes);
}

void Querier::ReportFetches(Observer& observer, int64_t dropped) {
  const Geometry& g = geometry();
  int64_t dropped_hot = 0;
  for (size_t i = 0; dropped > 0 && i < hot_rows_.size(); ++i) {
    const auto row = dropped_.begin() + hot_rows_[i] * g.kv_heads;
    dropped_hot = std::reduce(row, row + g.kv_heads, dropped_hot);
  }
  const int64_t misses = std::reduce(misses_.begin(), misses_.end(), int64_t{0});
  result_->bytes_fetched = bytes_in_place_ + (misses - (dropped - dropped_hot)) * g.block_bytes();
  observer.OnFetch(hot_lookups_ - dropped_hot - misses, misses, result_->bytes_fetched);
}

void Querier::Finish(State& state, Seconds compute) {
  if (result_ == nullptr) return;
  if (result_->mass) {
    // So far it holds the log of what was skipped. What was read is known exactly.
    const float* lse = Elements<float>(result_->lse).data();
    for (float& mass : Elements<float>(*result_->mass)) {
      const float read = *lse++;
      mass = mass == -kInfinity ? 1 : 1 / (1 + std::exp(mass - read));
    }
  }
  const int64_t dropped = std::reduce(dropped_.begin(), dropped_.end(), int64_t{0});
  bytes_read_ -= dropped * geometry().block_bytes();
  if (on_host()) ReportFetches(*state.options.observer, dropped);
  result_->bytes_read = bytes_read_;
  result_->dense_bytes = dense_bytes_;
  result_->compute_seconds = compute.count();
  state.options.observer->OnAttention(bytes_read_, dense_bytes_);
  state.audits.Sample(call_->identity, plan_, output_, Elements(result_->lse).data());
}

}  // namespace winnow

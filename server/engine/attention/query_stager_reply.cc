// A QueryStager's reply: sized before its first launch, and completed after its last.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "server/engine/attention/query_stager.h"

namespace winnow {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Each list's tokens ascending, with their weights, and then its padding.
void SortLists(Tensor& tokens, Tensor& weights) {
  const std::span<int> positions = Elements<int>(tokens);
  const std::span<float> values = Elements<float>(weights);
  std::vector<std::pair<unsigned, float>> list(tokens.shape[2]);
  for (size_t first = 0; first < positions.size(); first += list.size()) {
    for (size_t i = 0; i < list.size(); ++i) list[i] = {positions[first + i], values[first + i]};
    std::ranges::sort(list, {}, &std::pair<unsigned, float>::first);
    for (size_t i = 0; i < list.size(); ++i) {
      positions[first + i] = static_cast<int>(list[i].first);
      values[first + i] = list[i].second;
    }
  }
}

}  // namespace

absl::Status QueryStager::AllocateResult(int widest) {
  RequestMemory& memory = *call_->memory;
  const Geometry& g = geometry();
  const int64_t tokens = plan_.batch->tokens;
  Tensor& output = result_->output;
  Shape shape = {tokens, plan_.q_heads, g.value_dim};
  if (const std::optional<uint64_t> offset = call_->output_offset) {
    WINNOW_ASSIGN_OR_RETURN(const int64_t bytes,
                            Describe(output, "output", g.dtype, std::move(shape)));
    WINNOW_ASSIGN_OR_RETURN(output_, call_->region.Output(*offset, bytes));
  } else {
    WINNOW_RETURN_IF_ERROR(Allocate(output, "output", g.dtype, std::move(shape), memory));
    output_ = Elements(output).data();
  }
  WINNOW_RETURN_IF_ERROR(
      Allocate(result_->lse, "lse", DType::kFloat32, {tokens, plan_.q_heads}, memory));
  if (plan_.options->return_mass) {
    WINNOW_RETURN_IF_ERROR(
        Allocate(result_->mass.emplace(), "mass", DType::kFloat32, result_->lse.shape, memory));
    std::ranges::fill(Elements<float>(*result_->mass), -kInfinity);
  }
  if (std::ranges::any_of(plan_.selectors, &Selector::mass)) dropped_.resize(tokens * g.kv_heads);

  const bool by_token = plan_.options->return_tokens;
  if (!by_token && !plan_.options->return_blocks) return absl::OkStatus();
  const Shape lists = {tokens, g.kv_heads, widest};
  lists_ = &(by_token ? result_->tokens : result_->blocks).emplace();
  WINNOW_RETURN_IF_ERROR(
      Allocate(*lists_, by_token ? "tokens" : "blocks", DType::kInt32, lists, memory));
  std::ranges::fill(Elements<int>(*lists_), -1);
  if (!by_token) return absl::OkStatus();
  return Allocate(result_->weights.emplace(), "weights", DType::kFloat32, lists, memory);
}

absl::Status QueryStager::AllocateScores(int longest) {
  RequestMemory& memory = *call_->memory;
  const int64_t tokens = plan_.batch->tokens;
  WINNOW_RETURN_IF_ERROR(Allocate(scores_->scores, "scores", DType::kFloat32,
                                  {tokens, geometry().kv_heads, longest}, memory));
  std::ranges::fill(Elements<float>(scores_->scores), -kInfinity);
  return Allocate(scores_->counts, "counts", DType::kInt32, {tokens}, memory);
}

void QueryStager::CountFetches(int64_t dropped) {
  const Geometry& g = geometry();
  int64_t dropped_hot = 0;
  for (const auto& [row, own] : fetches_) {
    hot_misses_ = std::reduce(own.begin(), own.end(), hot_misses_);
    if (dropped == 0) continue;
    const auto first = dropped_.begin() + row * g.kv_heads;
    dropped_hot = std::reduce(first, first + g.kv_heads, dropped_hot);
  }
  const int64_t spared = (dropped - dropped_hot) * g.block_size;
  result_->bytes_fetched = bytes_in_place_ + (hot_misses_ - spared) * g.token_bytes();
  hot_lookups_ -= dropped_hot * g.block_size;
}

void QueryStager::CompleteMass() {
  const std::span<float> masses = Elements<float>(*result_->mass);
  const std::span<float> lse = Elements<float>(result_->lse);
  // For blocks it holds the log of what was skipped, and lse is that of what was read.
  for (size_t i = 0; i < masses.size(); ++i) {
    masses[i] = masses[i] == -kInfinity ? 1 : 1 / (1 + std::exp(masses[i] - lse[i]));
  }
  // With sampling, lse is that of both, and each stripe has a part of what was skipped.
  const size_t heads_per_kv = plan_.q_heads / geometry().kv_heads;
  for (const auto& [row, stripes, bars] : bars_) {
    for (size_t i = 0; i < bars.size(); ++i) {
      const size_t head =
          row * plan_.q_heads + i / (stripes * heads_per_kv) * heads_per_kv + i % heads_per_kv;
      masses[head] = std::max(masses[head] - std::exp(bars[i].skipped - lse[head]), 0.0F);
    }
  }
}

void QueryStager::CountSkippedBands() {
  const Geometry& g = geometry();
  for (const auto& [positions, skipped] : prefilled_) {
    for (int i = 0; i < std::ssize(skipped); ++i) {
      const Range band =
          positions.within(positions.begin / kBandTokens + i / g.kv_heads, kBandTokens);
      const int64_t bytes = int64_t{band.size()} * skipped[i] * g.token_bytes();
      bytes_read_ -= bytes;
      if (on_host()) bytes_in_place_ -= bytes;
    }
  }
}

void QueryStager::CompleteReply(Seconds compute) {
  if (result_ == nullptr) return;
  if (result_->mass) CompleteMass();
  if (result_->tokens) SortLists(*result_->tokens, *result_->weights);
  CountSkippedBands();
  const int64_t dropped = std::reduce(dropped_.begin(), dropped_.end(), int64_t{0});
  bytes_read_ -= dropped * geometry().block_bytes();
  sparse_.read -= dropped * geometry().block_bytes();
  if (on_host()) CountFetches(dropped);
  result_->bytes_read = bytes_read_;
  result_->dense_bytes = dense_bytes_;
  result_->compute_seconds = compute.count();
}

void QueryStager::FillUnread(Range rows, bool padding) {
  if (rows.size() == 0) return;
  // With all bits set, a number is NaN in every dtype.
  std::memset(output_ + rows.begin * plan_.output_bytes(), padding ? 0 : -1,
              rows.size() * plan_.output_bytes());
  std::fill_n(&Elements<float>(result_->lse)[int64_t{rows.begin} * plan_.q_heads],
              int64_t{rows.size()} * plan_.q_heads,
              padding ? -kInfinity : std::numeric_limits<float>::quiet_NaN());
}

void QueryStager::Account(State& state, Tenant& tenant) {
  if (result_ == nullptr) return;
  Observer& observer = *state.options.observer;
  if (on_host()) observer.OnFetch(hot_lookups_ - hot_misses_, hot_misses_, result_->bytes_fetched);
  observer.OnAttention({bytes_read_, dense_bytes_}, sparse_);
  tenant.sparse += sparse_;
  state.audits.Sample(call_->identity, plan_, output_, Elements(result_->lse).data());
}

}  // namespace winnow

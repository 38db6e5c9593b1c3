#include "server/engine/sequences/scale_learner.h"

#include <cmath>

#include "kernels/cpu/primitives/rows.h"

namespace winnow {
namespace {

// What is sampled. Once there are enough queries, few more are taken.
constexpr int kKeyDistance = 16;
constexpr int kMostKeysOfWrite = 64;
constexpr int kMostPassedOver = 1024;
constexpr int kQueryStep = 128;

// What is made of it.
constexpr int kEnoughKeys = 16;
constexpr int kEnoughQueries = 256;
constexpr int kRememberedRows = 512;
constexpr int kRowsPerReview = 16;
constexpr float kToleratedError = 2;

// Each row is divided by its size, so that no huge one can outweigh all others.
float SizeOfRow(const cpu::Channels& row, int dim) {
  float size = 0;
  for (int c = 0; c < dim; ++c) size += std::abs(row[c]);
  return size;
}

void Divide(cpu::Channels& row, int dim, float by) {
  for (int c = 0; c < dim; ++c) row[c] /= by;
}

}  // namespace

void ScaleLearner::AddKey(const std::byte* row, const std::byte* earlier) {
  cpu::Channels key;
  cpu::Channels center;
  for (int64_t head = 0; head < g_.kv_heads; ++head) {
    cpu::Widen(row + head * g_.key_bytes(), g_.head_dim, g_.dtype, key.data());
    cpu::Widen(earlier + head * g_.key_bytes(), g_.head_dim, g_.dtype, center.data());
    const float size = SizeOfRow(key, g_.head_dim) + SizeOfRow(center, g_.head_dim);
    Divide(key, g_.head_dim, size);
    Divide(center, g_.head_dim, size);
    spreads_.AddKey(static_cast<int>(head), key.data(), center.data());
  }
  ++unreviewed_;
}

void ScaleLearner::SeeKeys(const void* sequence, Range positions, const std::byte* rows) {
  const int64_t bytes = int64_t{g_.kv_heads} * g_.key_bytes();
  if (positions.size() > kKeyDistance) {
    const int step = std::max(kKeyDistance, CeilDiv(positions.size(), kMostKeysOfWrite));
    for (int row = kKeyDistance; row < positions.size(); row += step) {
      AddKey(rows + row * bytes, rows + (row - kKeyDistance) * bytes);
    }
    return;
  }

  if (sequence == kept_.sequence) {
    const int distance = positions.begin - kept_.position;
    if (0 <= distance && distance < kKeyDistance) return;
    if (0 <= distance && distance < kGroupTokens) AddKey(rows, kept_.row.data());
  } else if (kept_.sequence != nullptr && ++kept_.passed_over <= kMostPassedOver) {
    return;
  }
  kept_ = {sequence, positions.begin, 0, {rows, rows + bytes}};
}

void ScaleLearner::SeeQueries(int tokens, int q_heads, const std::byte* rows) {
  const int64_t seen = std::exchange(queries_seen_, queries_seen_ + tokens);
  const bool enough = spreads_.queries() >= kEnoughQueries;
  const int step = std::max(enough ? kQueryStep : 1, tokens / kEnoughQueries);
  const int heads_per_kv = q_heads / g_.kv_heads;
  cpu::Channels q;
  for (int64_t token = RoundUp(seen, step) - seen; token < tokens; token += step) {
    for (int head = 0; head < q_heads; ++head) {
      cpu::Widen(rows + (token * q_heads + head) * g_.key_bytes(), g_.head_dim, g_.dtype, q.data());
      Divide(q, g_.head_dim, SizeOfRow(q, g_.head_dim));
      spreads_.AddQuery(head / heads_per_kv, q.data(), heads_per_kv);
    }
    ++unreviewed_;
  }
  // The queries are heard as soon as there are enough.
  if (!enough && spreads_.queries() >= kEnoughQueries) unreviewed_ = kRowsPerReview;
}

std::optional<std::vector<float>> ScaleLearner::Review(std::span<const float> in_use) {
  if (unreviewed_ < kRowsPerReview) return std::nullopt;
  unreviewed_ = 0;
  std::vector<float> wanted = spreads_.Scales(kEnoughKeys, kEnoughQueries);
  spreads_.Forget(kRememberedRows);

  std::vector<float> errors(g_.head_dim);
  for (size_t first = 0; first < wanted.size(); first += errors.size()) {
    for (size_t c = 0; c < errors.size(); ++c) {
      errors[c] = wanted[first + c] / (in_use.empty() ? 1 : in_use[first + c]);
    }
    const float usual = Median(errors);
    const auto [least, most] = std::ranges::minmax(errors);
    if (least * kToleratedError < usual || most > usual * kToleratedError) return wanted;
  }
  return std::nullopt;
}

}  // namespace winnow

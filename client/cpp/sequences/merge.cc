#include <algorithm>
#include <bit>
#include <limits>

#include "sequences/split.h"
#include "transport/convert.h"

namespace winnow::client {
namespace {

struct Piece {
  std::span<const int> items;
  const v1::Tensor* rows;
};

// Pieces of 32-bit elements may differ in their last dimension, and are then padded.
v1::Tensor Join(std::span<const Piece> pieces, const RowStarts& starts, uint32_t padding) {
  const v1::Tensor& first = *pieces.front().rows;
  Shape shape(first.shape().begin(), first.shape().end());
  // A token's part of a tensor is some lines, each as long as the last dimension.
  const auto width_of = [&](const Piece& piece) {
    return shape.size() == 1 ? 1 : *piece.rows->shape().rbegin();
  };
  const int64_t lines = shape.size() == 3 ? shape[1] : 1;
  for (const Piece& piece : pieces) shape.back() = std::max(shape.back(), width_of(piece));
  const int64_t size = SizeOf(static_cast<DType>(first.dtype()));
  const int64_t line_bytes = size * (shape.size() == 1 ? 1 : shape.back());
  shape[0] = starts.back();

  v1::Tensor whole;
  whole.set_dtype(first.dtype());
  whole.mutable_shape()->Assign(shape.begin(), shape.end());
  std::string& data = *whole.mutable_data();
  data.resize(Product(shape) * size);
  if (padding != 0)
    std::fill_n(reinterpret_cast<uint32_t*>(data.data()), data.size() / sizeof padding, padding);
  for (const Piece& piece : pieces) {
    absl::string_view left = piece.rows->data();
    for (const int item : piece.items) {
      for (int64_t line = starts[item] * lines; line < starts[item + 1] * lines; ++line) {
        left.remove_prefix(left.copy(&data[line * line_bytes], width_of(piece) * size));
      }
    }
  }
  return whole;
}

}  // namespace

v1::SessionResponse Merge(std::span<const v1::SessionResponse> replies,
                          std::span<const Share> shares, const RowStarts& starts) {
  const auto join = [&](const auto& tensor_of, uint32_t padding = 0) {
    std::vector<Piece> pieces;
    pieces.reserve(replies.size());
    for (size_t i = 0; i < replies.size(); ++i)
      pieces.push_back({shares[i].items, &tensor_of(replies[i])});
    return Join(pieces, starts, padding);
  };
  v1::SessionResponse whole;
  if (replies[0].has_append()) return whole;
  if (replies[0].has_score()) {
    *whole.mutable_score()->mutable_scores() =
        join([](auto& reply) -> auto& { return reply.score().scores(); },
             std::bit_cast<uint32_t>(-std::numeric_limits<float>::infinity()));
    *whole.mutable_score()->mutable_counts() =
        join([](auto& reply) -> auto& { return reply.score().counts(); });
    return whole;
  }

  const auto of = [](const v1::SessionResponse& reply) -> auto& {
    return reply.has_step() ? reply.step().result() : reply.attend().result();
  };
  v1::AttentionResult& result = *whole.mutable_attend()->mutable_result();
  *result.mutable_output() = join([&](auto& reply) -> auto& { return of(reply).output(); });
  *result.mutable_lse() = join([&](auto& reply) -> auto& { return of(reply).lse(); });
  if (of(replies[0]).has_mass()) {
    *result.mutable_mass() = join([&](auto& reply) -> auto& { return of(reply).mass(); });
  }
  if (of(replies[0]).has_blocks()) {
    *result.mutable_blocks() = join([&](auto& reply) -> auto& { return of(reply).blocks(); }, -1U);
  }
  if (of(replies[0]).has_tokens()) {
    *result.mutable_tokens() = join([&](auto& reply) -> auto& { return of(reply).tokens(); }, -1U);
    *result.mutable_weights() = join([&](auto& reply) -> auto& { return of(reply).weights(); });
  }
  for (const v1::SessionResponse& reply : replies) {
    result.set_bytes_read(result.bytes_read() + of(reply).bytes_read());
    result.set_dense_bytes(result.dense_bytes() + of(reply).dense_bytes());
    result.set_bytes_fetched(result.bytes_fetched() + of(reply).bytes_fetched());
    result.set_compute_seconds(std::max(result.compute_seconds(), of(reply).compute_seconds()));
  }
  return whole;
}

}  // namespace winnow::client

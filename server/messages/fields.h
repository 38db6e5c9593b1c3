// The kinds of field that many messages have. Nothing here copies a tensor's data.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "server/engine/requests/input_tensor.h"
#include "winnow/v1/tensor.pb.h"

namespace winnow::messages {

// An optional field, from its has_x() and its x().
template <typename T>
std::optional<T> If(bool present, T value) {
  return present ? std::optional<T>(std::move(value)) : std::nullopt;
}

// These two refer to the message.
template <typename T>
std::span<const T> View(const google::protobuf::RepeatedField<T>& numbers) {
  return {numbers.data(), static_cast<size_t>(numbers.size())};
}

inline InputTensor View(const v1::Tensor& tensor) {
  return {tensor.dtype(), View(tensor.shape()), tensor.data(),
          If(tensor.has_offset(), tensor.offset()), tensor.handle()};
}

// Takes the tensor's bytes.
inline void Move(Tensor& tensor, v1::Tensor& out) {
  out.set_dtype(static_cast<v1::DType>(tensor.dtype));
  out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  out.set_data(std::move(tensor.bytes));
}

}  // namespace winnow::messages

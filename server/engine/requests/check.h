// The pieces that validation is written in. Every error names the field, its value and the limit.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "server/engine/requests/input_tensor.h"
#include "server/engine/requests/region.h"
#include "server/engine/tenants/host_memory.h"
#include "winnow/invalid.h"
#include "winnow/status_macros.h"
#include "winnow/tensor.h"

namespace winnow {

template <typename... Args>
absl::Status Unready(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

// A user's text, made safe for a message or a log line.
std::string Quote(absl::string_view text);

// RESOURCE_EXHAUSTED if there would be more of these things than the flag allows.
absl::Status CheckLimit(absl::string_view things, int64_t count, int64_t most,
                        absl::string_view flag);

// Runs `check` on every item. If any fail, returns the first error, naming each item that failed
// with its code.
absl::Status CheckItems(int count, absl::FunctionRef<absl::Status(int)> check);

// That the data has the size that the dtype and shape call for, and the dtype is of the right kind.
absl::Status CheckIndices(const InputTensor& tensor, const std::string& field);
absl::Status CheckTensor(const InputTensor& tensor, const std::string& field, DType dtype);
// The two halves of that, for a tensor whose data may lie in the region.
absl::Status CheckDType(const InputTensor& tensor, const std::string& field, DType dtype);
absl::StatusOr<const std::byte*> Locate(const InputTensor& tensor, const std::string& field,
                                        const Region& region);
// The same for an operator's tensors, which may have a handle in place of data.
absl::Status CheckOperand(const InputTensor& tensor, const std::string& field);
absl::Status CheckOperand(const InputTensor& tensor, const std::string& field, DType dtype,
                          const Shape& shape, absl::string_view meaning);
absl::Status CheckFloats(const InputTensor& tensor, const std::string& field);
// `meaning` names the dimensions: "[tokens, kv_heads, head_dim]".
inline absl::Status CheckShape(const InputTensor& tensor, absl::string_view field,
                               absl::Span<const int64_t> shape, absl::string_view meaning) {
  return CheckShape(absl::MakeConstSpan(tensor.shape), field, shape, meaning);
}

// A tensor that has passed CheckIndices.
class Indices {
 public:
  explicit Indices(const InputTensor& tensor) : tensor_(tensor) {}

  int64_t size() const { return std::ssize(tensor_.data) / SizeOf(DTypeOf(tensor_)); }
  int64_t operator[](int64_t i) const {
    return DTypeOf(tensor_) == DType::kInt32 ? At<int32_t>(i) : At<int64_t>(i);
  }
  // Such as "topk[0, 3, 1]".
  std::string Name(absl::string_view field, int64_t i) const;

 private:
  template <typename T>
  T At(int64_t i) const {
    T value;
    std::memcpy(&value, tensor_.data.data() + i * sizeof(T), sizeof(T));
    return value;
  }

  InputTensor tensor_;
};

// Gives a result its dtype and shape, and returns the size of its data.
absl::StatusOr<int64_t> Describe(Tensor& tensor, const std::string& field, DType dtype,
                                 Shape shape);
// Also sizes its data, if the request may take that much.
absl::Status Allocate(Tensor& tensor, const std::string& field, DType dtype, Shape shape,
                      RequestMemory& memory);

template <typename T = std::byte>
std::span<T> Elements(Tensor& tensor) {
  return {reinterpret_cast<T*>(tensor.bytes.data()), tensor.bytes.size() / sizeof(T)};
}

}  // namespace winnow

#include "server/engine/requests/check.h"

#include <ranges>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "winnow/status.h"

namespace winnow {
namespace {

absl::Status CheckKind(const InputTensor& tensor, const std::string& field, bool dtype_fits,
                       absl::string_view wanted) {
  WINNOW_RETURN_IF_ERROR(BytesOf(tensor, field).status());
  if (dtype_fits) return absl::OkStatus();
  return Invalid("%s has dtype %s, and must be %s", field, NameOf(DTypeOf(tensor)), wanted);
}

absl::Status CheckSent(const InputTensor& tensor, const std::string& field) {
  if (tensor.handle.empty()) return absl::OkStatus();
  return Invalid("%s has a handle, which only operators take", field);
}

absl::Status CheckData(const InputTensor& tensor, const std::string& field, bool dtype_fits,
                       absl::string_view wanted) {
  WINNOW_RETURN_IF_ERROR(CheckKind(tensor, field, dtype_fits, wanted));
  if (tensor.offset) return Invalid("%s has an offset, and must have data instead", field);
  if (tensor.handle.empty()) return Locate(tensor, field, {}).status();
  if (tensor.data.empty()) return absl::OkStatus();
  return Invalid("%s has data and a handle, and must have only one", field);
}

}  // namespace

std::string Quote(absl::string_view text) {
  constexpr size_t kLongest = 256;
  if (text.size() <= kLongest) return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\"");
  return absl::StrCat("\"", absl::CEscape(text.substr(0, kLongest)), "\"...");
}

absl::Status CheckLimit(absl::string_view things, int64_t count, int64_t most,
                        absl::string_view flag) {
  if (count <= most) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "that would make %d %s, and the limit is %d (--%s)", count, things, most, flag));
}

absl::Status CheckItems(int count, absl::FunctionRef<absl::Status(int)> check) {
  absl::Status first;
  std::vector<int> faults;
  for (int item = 0; item < count; ++item) {
    const absl::Status status = check(item);
    first.Update(status);
    if (!status.ok() && status.code() == first.code()) faults.push_back(item);
  }
  if (first.ok()) return first;
  const std::string others =
      faults.size() > 1 ? absl::StrFormat(" (and %d more)", faults.size() - 1) : "";
  const absl::Status named(first.code(),
                           absl::StrFormat("item %d%s: %s", faults[0], others, first.message()));
  return WithItemsAtFault(IsSequenceLost(first) ? WithSequenceLost(named) : named, faults);
}

absl::Status CheckOperand(const InputTensor& tensor, const std::string& field) {
  return CheckData(tensor, field, true, "");
}

absl::Status CheckOperand(const InputTensor& tensor, const std::string& field, DType dtype,
                          const Shape& shape, absl::string_view meaning) {
  WINNOW_RETURN_IF_ERROR(CheckData(tensor, field, DTypeOf(tensor) == dtype, NameOf(dtype)));
  return CheckShape(tensor, field, shape, meaning);
}

absl::Status CheckFloats(const InputTensor& tensor, const std::string& field) {
  return CheckData(tensor, field, IsFloat(DTypeOf(tensor)),
                   "float16, bfloat16, float32 or float64");
}

absl::Status CheckIndices(const InputTensor& tensor, const std::string& field) {
  WINNOW_RETURN_IF_ERROR(CheckSent(tensor, field));
  const DType dtype = DTypeOf(tensor);
  return CheckData(tensor, field, dtype == DType::kInt32 || dtype == DType::kInt64,
                   "int32 or int64");
}

absl::Status CheckTensor(const InputTensor& tensor, const std::string& field, DType dtype) {
  WINNOW_RETURN_IF_ERROR(CheckSent(tensor, field));
  return CheckData(tensor, field, DTypeOf(tensor) == dtype, NameOf(dtype));
}

absl::Status CheckDType(const InputTensor& tensor, const std::string& field, DType dtype) {
  WINNOW_RETURN_IF_ERROR(CheckSent(tensor, field));
  return CheckKind(tensor, field, DTypeOf(tensor) == dtype, NameOf(dtype));
}

absl::StatusOr<const std::byte*> Locate(const InputTensor& tensor, const std::string& field,
                                        const Region& region) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(tensor, field));
  if (tensor.offset) {
    if (tensor.data.empty()) return region.Input(*tensor.offset, bytes, field);
    return Invalid("%s has data and an offset, and must have only one", field);
  }
  if (std::ssize(tensor.data) == bytes) {
    return reinterpret_cast<const std::byte*>(tensor.data.data());
  }
  return Invalid("%s has %d bytes of data, and %s of shape %s takes %d", field, tensor.data.size(),
                 NameOf(DTypeOf(tensor)), Format(ShapeOf(tensor)), bytes);
}

std::string Indices::Name(absl::string_view field, int64_t i) const {
  Shape position = ShapeOf(tensor_);
  for (int64_t& size : std::views::reverse(position)) i /= std::exchange(size, i % size);
  return absl::StrCat(field, position.empty() ? "" : Format(position));
}

absl::StatusOr<int64_t> Describe(Tensor& tensor, const std::string& field, DType dtype,
                                 Shape shape) {
  tensor.dtype = dtype;
  tensor.shape = std::move(shape);
  return BytesOf(AsInput(tensor), field);
}

absl::Status Allocate(Tensor& tensor, const std::string& field, DType dtype, Shape shape,
                      RequestMemory& memory) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, Describe(tensor, field, dtype, std::move(shape)));
  if (bytes > memory.max_request_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s would take %d bytes, and the limit is %d (--max_request_size)", field,
                        bytes, memory.max_request_bytes()));
  }
  WINNOW_RETURN_IF_ERROR(memory.Add(bytes));
  tensor.bytes.resize(bytes);
  return absl::OkStatus();
}

}  // namespace winnow

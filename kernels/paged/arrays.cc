#include "kernels/paged/arrays.h"

#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

// In elements. That of a dimension with one element or none means nothing, and is given as if the
// array were row-major.
Array::Sizes StridesOf(const Array& array, bool row_major = false) {
  Array::Sizes strides(array.shape.size());
  int64_t packed = 1;
  for (size_t i = strides.size(); i-- > 0; packed *= array.shape[i]) {
    const bool given = !row_major && !array.strides.empty() && array.shape[i] > 1;
    strides[i] = given ? array.strides[i] : packed;
  }
  return strides;
}

bool IsEmpty(const Array& array) { return std::ranges::count(array.shape, 0) > 0; }

absl::Status CheckKind(const Array& array, const Wanted& wanted) {
  if (array.device != wanted.device) {
    return Invalid("%s is on %s, and must be on %s, like the rest of the call", wanted.field,
                   DeviceName(array.device), DeviceName(wanted.device));
  }
  if (array.dtype != wanted.dtype) {
    return Invalid("%s has dtype %s, and must be %s", wanted.field, NameOf(array.dtype),
                   NameOf(wanted.dtype));
  }
  WINNOW_RETURN_IF_ERROR(CheckShape(array.shape, wanted.field, wanted.shape, wanted.meaning));
  if (!array.strides.empty() && array.strides.size() != array.shape.size()) {
    return Invalid("%s has %d strides, and must have %d or none", wanted.field,
                   array.strides.size(), array.shape.size());
  }
  if (array.data == nullptr && !IsEmpty(array)) return Invalid("%s has no data", wanted.field);
  return absl::OkStatus();
}

}  // namespace

std::string DeviceName(int device) {
  return device == kCpu ? "cpu" : absl::StrCat("cuda:", device);
}

absl::StatusOr<Array::Sizes> RowStrides(const Array& array, const Wanted& wanted, int alignment) {
  WINNOW_RETURN_IF_ERROR(CheckKind(array, wanted));
  Array::Sizes strides = StridesOf(array);
  bool good = strides.back() == 1 && reinterpret_cast<uintptr_t>(array.data) % alignment == 0;
  strides.pop_back();
  for (int64_t& stride : strides) good &= (stride *= SizeOf(array.dtype)) % alignment == 0;
  if (good || IsEmpty(array)) return strides;
  return Invalid(
      "%s has strides %s from address %p, and its rows must be contiguous and aligned to %d bytes",
      wanted.field, Format(StridesOf(array)), array.data, alignment);
}

absl::StatusOr<Rows> RowsOf(const Array& array, const Wanted& wanted) {
  WINNOW_ASSIGN_OR_RETURN(const Array::Sizes strides, RowStrides(array, wanted, 16));
  return Rows{static_cast<Address>(array.data), strides[0], strides[1]};
}

absl::Status CheckRowMajor(const Array& array, const Wanted& wanted) {
  WINNOW_RETURN_IF_ERROR(RowStrides(array, wanted, SizeOf(wanted.dtype)).status());
  if (IsEmpty(array) || StridesOf(array) == StridesOf(array, true)) return absl::OkStatus();
  return Invalid("%s has strides %s, and must be row-major", wanted.field, Format(array.strides));
}

absl::StatusOr<Address> MemoryOf(const Array& array, absl::string_view field, int device,
                                 int64_t bytes) {
  WINNOW_RETURN_IF_ERROR(
      RowStrides(array, {field, device, DType::kUInt8, {kAny}, "[bytes]"}, 16).status());
  if (array.shape[0] >= bytes) return static_cast<Address>(array.data);
  return Invalid("%s has %d bytes, and must have at least %d", field, array.shape[0], bytes);
}

}  // namespace winnow::paged

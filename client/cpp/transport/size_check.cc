#include "transport/size_check.h"

#include "absl/strings/str_format.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// Copying this much takes far longer than asking for the limits.
constexpr double kWorthAsking = 64 << 20;

}  // namespace

absl::Status SizeCheck::Add(absl::string_view field, const TensorView& view, double part) {
  // A malformed view is left to the call's own validation.
  if (view.handle != nullptr || view.dtype < DType::kFloat16 || view.dtype > DType::kUInt8) {
    return absl::OkStatus();
  }
  double bytes = part * SizeOf(view.dtype);
  for (const int64_t size : view.shape) bytes *= static_cast<double>(size);
  total_bytes_ += bytes;
  if (total_bytes_ < kWorthAsking) return absl::OkStatus();

  if (!limits_) {
    v1::SessionRequest call;
    call.mutable_get_status();
    WINNOW_ASSIGN_OR_RETURN(const v1::SessionResponse reply, connection_.Call(call));
    limits_ = reply.get_status();
  }
  const auto check = [](absl::string_view what, double size, int64_t limit, const char* flag) {
    if (limit == 0 || size <= static_cast<double>(limit)) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s takes %.0f bytes, and the limit is %d (--%s)", what, size, limit, flag));
  };
  WINNOW_RETURN_IF_ERROR(check(field, bytes, limits_->max_tensor_bytes(), "max_tensor_size"));
  return check(absl::StrCat("with ", field, ", the request"), total_bytes_,
               limits_->max_request_bytes(), "max_request_size");
}

}  // namespace winnow::client

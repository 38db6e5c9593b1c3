#include "server/messages/limits.h"

#include "server/engine/requests/check.h"
#include "winnow/wire.h"

namespace winnow::messages {
namespace {

absl::Status CheckOne(const v1::Tensor& tensor, const std::string& field,
                      const EngineOptions& options) {
  if (tensor.shape_size() > options.max_tensor_rank) {
    return Invalid("%s has %d dimensions, and the limit is %d (--max_tensor_rank)", field,
                   tensor.shape_size(), options.max_tensor_rank);
  }
  // A malformed tensor is left to the call's own validation.
  const int64_t bytes = wire::ExpectedBytes(tensor, field).value_or(0);
  if (bytes <= options.max_tensor_bytes || !tensor.handle().empty()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s takes %d bytes, and the limit is %d (--max_tensor_size)", field, bytes,
                      options.max_tensor_bytes));
}

}  // namespace

absl::Status CheckTensorLimits(const wire::Message& request, const EngineOptions& options) {
  const auto& type = *request.GetDescriptor();
  const auto& reflection = *request.GetReflection();
  for (int i = 0; i < type.field_count(); ++i) {
    const auto* field = type.field(i);
    if (!wire::IsOneMessage(field) || !reflection.HasField(request, field)) continue;
    const wire::Message& inner = reflection.GetMessage(request, field);
    WINNOW_RETURN_IF_ERROR(
        field->message_type() == v1::Tensor::descriptor()
            ? CheckOne(static_cast<const v1::Tensor&>(inner), std::string(field->name()), options)
            : CheckTensorLimits(inner, options));
  }
  return absl::OkStatus();
}

}  // namespace winnow::messages

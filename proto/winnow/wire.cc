#include "winnow/wire.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/util/message_differencer.h"
#include "winnow/dtype.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"
#include "winnow/tensor_bytes.h"

namespace winnow::wire {
namespace {

using google::protobuf::FieldDescriptor;

constexpr size_t kChunkBytes = 1 << 20;

static_assert(static_cast<int>(DType::kFloat16) == v1::D_TYPE_FLOAT16 &&
              static_cast<int>(DType::kUInt8) == v1::DType_MAX);

v1::Tensor* AsTensor(Message* message) {
  return message->GetDescriptor() == v1::Tensor::descriptor() ? static_cast<v1::Tensor*>(message)
                                                              : nullptr;
}

v1::Tensor* FindTensor(Message* message, const std::string& path) {
  for (const absl::string_view name : absl::StrSplit(path, '.')) {
    const FieldDescriptor* field = message->GetDescriptor()->FindFieldByName(std::string(name));
    const auto* reflection = message->GetReflection();
    if (!IsOneMessage(field) || !reflection->HasField(*message, field)) return nullptr;
    message = reflection->MutableMessage(message, field);
  }
  return AsTensor(message);
}

}  // namespace

v1::Error ToError(const absl::Status& status) {
  v1::Error error;
  error.set_code(status.raw_code());
  error.set_message(std::string(status.message()));
  for (const int item : ItemsAtFault(status)) error.add_items(item);
  error.set_sequence_lost(IsSequenceLost(status));
  return error;
}

absl::Status FromError(const v1::Error& error) {
  const absl::Status status =
      WithItemsAtFault(absl::Status(static_cast<absl::StatusCode>(error.code()), error.message()),
                       {error.items().begin(), error.items().end()});
  return error.sequence_lost() ? WithSequenceLost(status) : status;
}

const FieldDescriptor* BodyField(const Message& envelope) {
  return envelope.GetReflection()->GetOneofFieldDescriptor(envelope,
                                                           envelope.GetDescriptor()->oneof_decl(0));
}

std::string Difference(const Message& before, const Message& after) {
  std::string report;
  google::protobuf::util::MessageDifferencer differencer;
  differencer.ReportDifferencesToString(&report);
  differencer.Compare(before, after);
  return absl::StrReplaceAll(absl::StripTrailingAsciiWhitespace(report), {{"\n", "; "}});
}

v1::Tensor* OutputOf(v1::SessionResponse& response) {
  if (response.has_step()) return response.mutable_step()->mutable_result()->mutable_output();
  if (response.has_attend()) return response.mutable_attend()->mutable_result()->mutable_output();
  if (response.step_pages().has_result()) {
    return response.mutable_step_pages()->mutable_result()->mutable_output();
  }
  return nullptr;
}

absl::StatusOr<int64_t> ExpectedBytes(const v1::Tensor& tensor, const std::string& field) {
  return TensorBytes(tensor.dtype(), std::span(tensor.shape().data(), tensor.shape_size()), field);
}

OutgoingChunks::OutgoingChunks(Message& envelope) {
  if (envelope.ByteSizeLong() > kLargestWholeMessage) Detach(envelope, "");
}

void OutgoingChunks::Detach(Message& message, const std::string& path) {
  if (v1::Tensor* tensor = AsTensor(&message)) {
    for (size_t offset = 0; offset < tensor->data().size(); offset += kChunkBytes) {
      pieces_.push_back({.tensor = tensors_.size(), .offset = offset});
    }
    tensors_.push_back({.field = path, .bytes = std::exchange(*tensor->mutable_data(), {})});
    return;
  }
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (!IsOneMessage(field)) continue;
    Detach(*message.GetReflection()->MutableMessage(&message, field),
           absl::StrCat(path, path.empty() ? "" : ".", field->name()));
  }
}

void OutgoingChunks::Fill(size_t index, v1::Chunk& chunk) const {
  const auto [tensor, offset] = pieces_[index];
  chunk.set_field(tensors_[tensor].field);
  chunk.mutable_data()->assign(tensors_[tensor].bytes, offset, kChunkBytes);
}

absl::Status AttachChunk(const v1::Chunk& chunk, Message& envelope,
                         absl::FunctionRef<absl::Status(int64_t)> take) {
  v1::Tensor* tensor = FindTensor(&envelope, chunk.field());
  if (tensor == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("chunk.field is \"%s\", which is no tensor of the announcing message",
                        absl::CEscape(chunk.field().substr(0, 64))));
  }
  WINNOW_ASSIGN_OR_RETURN(const int64_t expected, ExpectedBytes(*tensor, chunk.field()));
  std::string& data = *tensor->mutable_data();
  if (std::cmp_greater(data.size() + chunk.data().size(), expected)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the chunks of %s hold more than the %d bytes of its shape", chunk.field(), expected));
  }
  if (std::cmp_less(data.capacity(), expected)) WINNOW_RETURN_IF_ERROR(take(expected));
  data.reserve(expected);
  data.append(chunk.data());
  return absl::OkStatus();
}

}  // namespace winnow::wire

// The parts of the protocol that both ends implement: errors, and a session's calls and chunks.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "winnow/v1/session.pb.h"

namespace winnow::wire {

using Message = google::protobuf::Message;

// The metadata by which a client's streams share their turns.
inline constexpr char kClientKey[] = "winnow-client";
// The metadata that holds "Bearer TOKEN".
inline constexpr char kAuthorizationKey[] = "authorization";
// Beyond this, a message's tensors travel in chunks or parts.
inline constexpr size_t kLargestWholeMessage = 3 << 20;

// Asked now and then during a wait. An error ends it, and becomes its result.
using Patience = std::function<absl::Status()>;
inline constexpr std::chrono::milliseconds kPatienceEvery(25);

v1::Error ToError(const absl::Status& status);
absl::Status FromError(const v1::Error& error);

inline bool IsOneMessage(const google::protobuf::FieldDescriptor* field) {
  return field != nullptr && field->message_type() != nullptr && !field->is_repeated();
}

// The field of `envelope`'s body that is set, or null.
const google::protobuf::FieldDescriptor* BodyField(const Message& envelope);

// Such as "modified: kv_heads: 8 -> 4". Empty if they are equal.
std::string Difference(const Message& before, const Message& after);

// The output in the reply to an Attend, a Step or a StepPages, or null.
v1::Tensor* OutputOf(v1::SessionResponse& response);

// The size that a tensor's dtype and shape call for. `field` names it in errors.
absl::StatusOr<int64_t> ExpectedBytes(const v1::Tensor& tensor, const std::string& field);

// The data of a large message's tensors, taken out of it to travel in chunks. A small message is
// left as it is, and has no chunks.
class OutgoingChunks {
 public:
  explicit OutgoingChunks(Message& envelope);

  size_t size() const { return pieces_.size(); }
  void Fill(size_t index, v1::Chunk& chunk) const;

 private:
  struct Data {
    std::string field;
    std::string bytes;
  };
  struct Piece {
    size_t tensor;
    size_t offset;
  };

  void Detach(Message& message, const std::string& path);

  std::vector<Data> tensors_;
  std::vector<Piece> pieces_;
};

// Adds a chunk to its tensor in `envelope`. For a tensor's first, it asks `take` for the bytes of
// all before it allocates them.
absl::Status AttachChunk(const v1::Chunk& chunk, Message& envelope,
                         absl::FunctionRef<absl::Status(int64_t)> take);

}  // namespace winnow::wire

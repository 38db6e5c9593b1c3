#include "server/session.h"

#include "server/engine/requests/check.h"
#include "server/messages/execute.h"
#include "server/messages/limits.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

constexpr uint64_t kLongestTimeoutMicros = uint64_t{1} << 50;

class Session {
 public:
  Session(Engine& engine, SessionStream& stream, SessionTable::Place& place, CallOptions caller)
      : engine_(engine), stream_(stream), place_(place), call_(std::move(caller)) {}

  bool ServeCall() {
    v1::SessionRequest request;
    if (!Read(request) || (call_.revoked != nullptr && *call_.revoked)) return false;
    RequestMemory memory(engine_.host_memory(), call_.identity);
    call_.memory = &memory;
    announced_ = std::max(request.chunks(), request.parts());
    received_ = 0;
    transfer_ = {};
    v1::SessionResponse response;
    response.set_id(request.id());
    if (const absl::Status status = Run(request, response); !status.ok()) {
      *response.mutable_error() = wire::ToError(status);
    }
    // What was announced is read even after an error, so that the stream stays in step.
    while (received_ < announced_ && Read(next_)) ++received_;
    next_.Clear();
    response.set_draining(engine_.draining());
    const bool open = Timed([&] { return Send(response); });
    engine_.options().observer->OnTransfer(transfer_);
    return open;
  }

 private:
  bool Read(v1::SessionRequest& request) {
    return place_.AwaitClient([&] { return stream_.Read(request); });
  }
  bool Write(v1::SessionResponse& response) {
    return place_.AwaitClient([&] { return stream_.Write(response); });
  }

  bool Timed(absl::FunctionRef<bool()> transfer) {
    const Clock::time_point start = Clock::now();
    const bool open = transfer();
    transfer_ += Clock::now() - start;
    return open;
  }

  absl::Status Run(v1::SessionRequest& request, v1::SessionResponse& response) {
    call_.deadline = Clock::time_point::max();
    if (const uint64_t micros = request.timeout_micros(); micros > 0) {
      call_.deadline = engine_.options().now() +
                       std::chrono::microseconds(std::min(micros, kLongestTimeoutMicros));
    }
    call_.output_offset.reset();
    if (request.has_output_offset()) call_.output_offset = request.output_offset();

    if (absl::Status status = Complete(request); !status.ok()) {
      engine_.options().observer->OnRequest(kSessionMethod, status.code(), transfer_);
      return status;
    }
    if (request.parts() > 0) {
      response.mutable_append();
      return messages::ExecuteInParts(
          engine_, request.append(), [this] { return NextPart(); }, call_);
    }
    const auto* reply_field =
        v1::SessionResponse::descriptor()->FindFieldByNumber(request.body_case());
    return messages::Execute(
        engine_, Body(request),
        *v1::SessionResponse::GetReflection()->MutableMessage(&response, reply_field), call_);
  }

  static const wire::Message& Body(const v1::SessionRequest& request) {
    return v1::SessionRequest::GetReflection()->GetMessage(request, wire::BodyField(request));
  }

  static absl::Status Check(const v1::SessionRequest& request) {
    if (request.body_case() == v1::SessionRequest::BODY_NOT_SET) {
      return absl::UnimplementedError("the message has no call that this server knows");
    }
    if (request.has_chunk() || request.has_part()) {
      return Invalid("a chunk or a part arrived that no call announced");
    }
    if (request.parts() > 0 && (!request.has_append() || request.chunks() > 0)) {
      return Invalid("parts is %d, and must be 0 except for an Append without chunks",
                     request.parts());
    }
    if (request.has_output_offset() && !request.has_step() && !request.has_attend() &&
        !request.has_step_pages()) {
      return Invalid("output_offset is only for Attend, Step and StepPages");
    }
    return absl::OkStatus();
  }

  // A transport has already moved any payload that it could.
  absl::Status TakeRegion(const v1::SessionRequest& message) {
    call_.region = stream_.region();
    if (message.payload().empty()) return absl::OkStatus();
    return Invalid("payload has %d bytes, and must have at most 3 MiB, or none on a lane",
                   message.payload().size());
  }

  // Reads the next of the announced messages.
  absl::Status Receive(v1::SessionRequest::BodyCase wanted, const char* name) {
    if (!Timed([this] { return Read(next_); })) {
      return Invalid("the stream ended after %d of %d %ss", received_, std::exchange(announced_, 0),
                     name);
    }
    ++received_;
    if (next_.body_case() == wanted) return TakeRegion(next_);
    return Invalid("message %d of %d announced %ss is no %s", received_ - 1, announced_, name,
                   name);
  }

  absl::StatusOr<const v1::Part*> NextPart() {
    if (received_ == announced_) return nullptr;
    WINNOW_RETURN_IF_ERROR(Receive(v1::SessionRequest::kPart, "part"));
    return &next_.part();
  }

  // Checks the call's first message, and adds its chunks.
  absl::Status Complete(v1::SessionRequest& request) {
    WINNOW_RETURN_IF_ERROR(Check(request));
    WINNOW_RETURN_IF_ERROR(TakeRegion(request));
    if (request.chunks() == 0) return absl::OkStatus();
    WINNOW_RETURN_IF_ERROR(messages::CheckTensorLimits(Body(request), engine_.options()));
    const auto take = [&](int64_t bytes) {
      const int64_t room = call_.memory->max_request_bytes() - call_.memory->bytes();
      if (bytes <= room) return call_.memory->Add(bytes);
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%s takes %d bytes, and only %d are left of the limit on a request's size",
          next_.chunk().field(), bytes, room));
    };
    while (received_ < announced_) {
      WINNOW_RETURN_IF_ERROR(Receive(v1::SessionRequest::kChunk, "chunk"));
      WINNOW_RETURN_IF_ERROR(wire::AttachChunk(next_.chunk(), request, take));
    }
    return absl::OkStatus();
  }

  bool Send(v1::SessionResponse& response) {
    const wire::OutgoingChunks chunks(response);
    response.set_chunks(chunks.size());
    bool open = Write(response);
    v1::SessionResponse next;
    next.set_id(response.id());
    for (size_t i = 0; open && i < chunks.size(); ++i) {
      chunks.Fill(i, *next.mutable_chunk());
      open = Write(next);
    }
    return open;
  }

  Engine& engine_;
  SessionStream& stream_;
  SessionTable::Place& place_;
  CallOptions call_;
  // The messages that follow the current call.
  uint64_t announced_ = 0;
  uint64_t received_ = 0;
  v1::SessionRequest next_;
  Seconds transfer_{};
};

}  // namespace

void ServeSession(Engine& engine, SessionStream& stream, SessionTable::Place& place,
                  CallOptions caller) {
  Session session(engine, stream, place, std::move(caller));
  while (session.ServeCall()) {
  }
}

}  // namespace winnow

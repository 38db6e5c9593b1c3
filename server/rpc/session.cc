// The stream of calls. One thread reads a call, runs it and writes its reply, with no hand-offs.
#include "server/engine/check.h"
#include "server/rpc/services.h"
#include "winnow/v1/session.grpc.pb.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

using Stream = grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>;

constexpr uint64_t kLongestTimeoutMicros = uint64_t{1} << 50;

// Reads all the chunks even after a bad one, so that the stream stays in step.
absl::Status ReceiveChunks(Stream& stream, v1::SessionRequest& request, int64_t room_bytes) {
  absl::Status status;
  v1::SessionRequest next;
  for (uint64_t i = 0; i < request.chunks(); ++i) {
    if (!stream.Read(&next))
      return Invalid("the stream ended after %d of %d chunks", i, request.chunks());
    if (!status.ok()) continue;
    const absl::StatusOr<int64_t> taken =
        next.has_chunk()
            ? wire::AttachChunk(next.chunk(), request, room_bytes)
            : Invalid("message %d of %d announced chunks is no chunk", i, request.chunks());
    status = taken.status();
    room_bytes -= taken.value_or(0);
  }
  return status;
}

bool Send(Stream& stream, v1::SessionResponse& response) {
  const wire::OutgoingChunks chunks(response);
  response.set_chunks(chunks.size());
  bool open = stream.Write(response);
  v1::SessionResponse next;
  next.set_id(response.id());
  for (size_t i = 0; open && i < chunks.size(); ++i) {
    chunks.Fill(i, *next.mutable_chunk());
    open = stream.Write(next);
  }
  return open;
}

class Sessions final : public v1::SessionService::Service {
 public:
  explicit Sessions(Engine& engine) : engine_(engine) {}

  grpc::Status Session(grpc::ServerContext* context, Stream* stream) override {
    while (true) {
      v1::SessionRequest request;
      if (!stream->Read(&request)) break;
      v1::SessionResponse response;
      response.set_id(request.id());
      if (const absl::Status status = Run(*context, *stream, request, response); !status.ok()) {
        *response.mutable_error() = wire::ToError(status);
      }
      if (!Send(*stream, response)) break;
    }
    return grpc::Status::OK;
  }

 private:
  absl::Status Run(grpc::ServerContext& context, Stream& stream, v1::SessionRequest& request,
                   v1::SessionResponse& response) {
    CallOptions call = {.cancelled = [&] { return context.IsCancelled(); }};
    if (const uint64_t micros = request.timeout_micros(); micros > 0) {
      call.deadline = engine_.options().now() +
                      std::chrono::microseconds(std::min(micros, kLongestTimeoutMicros));
    }
    WINNOW_RETURN_IF_ERROR(ReceiveChunks(stream, request, engine_.options().max_request_bytes));

    const auto* field = wire::BodyField(request);
    if (field == nullptr)
      return absl::UnimplementedError("the message has no call that this server knows");
    if (request.has_chunk()) return Invalid("a chunk arrived that no call announced");
    const auto* reply_field = v1::SessionResponse::descriptor()->FindFieldByNumber(field->number());
    return engine_.Execute(
        v1::SessionRequest::GetReflection()->GetMessage(request, field),
        *v1::SessionResponse::GetReflection()->MutableMessage(&response, reply_field), call);
  }

  Engine& engine_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateSessionService(Engine& engine) {
  return std::make_unique<Sessions>(engine);
}

}  // namespace winnow

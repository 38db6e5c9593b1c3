#include "grpcpp/generic/generic_stub.h"
#include "transport/grpc_call.h"
#include "winnow/framing.h"
#include "winnow/status_macros.h"
#include "winnow/v1/session.grpc.pb.h"

namespace winnow::client {
namespace {

constexpr char kMethod[] = "/winnow.v1.SessionService/Session";

class GrpcSession final : public Session {
 public:
  explicit GrpcSession(const Endpoint& endpoint)
      : call_(endpoint),
        stream_(Stub(endpoint.channel).PrepareCall(&call_.context, kMethod, &call_.queue)) {
    stream_->StartCall(&call_);
  }
  ~GrpcSession() override {
    if (ended_) return;
    call_.context.TryCancel();
    End().IgnoreError();
  }

  absl::Status Await(const Patience& patience) {
    return call_.Await(patience) ? absl::OkStatus() : End();
  }

  absl::Status Send(const v1::SessionRequest& request, size_t used,
                    const Patience& patience) override {
    const auto release = [](void* held) { delete static_cast<std::shared_ptr<Memory>*>(held); };
    const grpc::Slice payload =
        used == 0 ? grpc::Slice()
                  : grpc::Slice(memory_->data(), used, release, new std::shared_ptr(memory_));
    stream_->Write(wire::Frame(request, payload), &call_);
    return Await(patience);
  }

  absl::Status Receive(v1::SessionResponse& response, const Patience& patience) override {
    if (!std::exchange(reading_, false)) stream_->Read(&incoming_, &call_);
    WINNOW_RETURN_IF_ERROR(Await(patience));
    response = std::move(incoming_);
    return absl::OkStatus();
  }

  bool Readable() override {
    if (!std::exchange(reading_, true)) stream_->Read(&incoming_, &call_);
    return call_.Poll();
  }

  std::span<std::byte> region() override { return *memory_; }
  int64_t part_bytes() const override { return kSmallPartBytes; }
  // gRPC lets go of a payload once it has sent it, which is usually by now.
  absl::StatusOr<size_t> PlacePart(const Patience& /*patience*/) override {
    if (memory_.use_count() > 1) memory_ = std::make_unique_for_overwrite<Memory>();
    return 0;
  }

 private:
  using Stub = grpc::TemplatedGenericStub<grpc::ByteBuffer, v1::SessionResponse>;
  using Memory = std::array<std::byte, wire::kStreamRegionBytes>;

  // For a stream that has failed or been cancelled.
  absl::Status End() {
    ended_ = true;
    // The status comes after the last message.
    if (!reading_) stream_->Read(&incoming_, &call_);
    while (call_.Await(nullptr)) stream_->Read(&incoming_, &call_);
    grpc::Status status;
    stream_->Finish(&status, &call_);
    call_.Await(nullptr);
    return call_.Explain(status);
  }

  GrpcCall call_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<grpc::ByteBuffer, v1::SessionResponse>> stream_;
  std::shared_ptr<Memory> memory_ = std::make_unique_for_overwrite<Memory>();
  v1::SessionResponse incoming_;
  bool reading_ = false;
  bool ended_ = false;
};

}  // namespace

OpenedSession OpenGrpcSession(const Endpoint& endpoint, const Patience& patience) {
  auto session = std::make_unique<GrpcSession>(endpoint);
  WINNOW_RETURN_IF_ERROR(session->Await(patience));
  return session;
}

}  // namespace winnow::client

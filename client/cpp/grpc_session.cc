#include "grpc_call.h"
#include "winnow/status_macros.h"
#include "winnow/v1/session.grpc.pb.h"

namespace winnow::client {
namespace {

class GrpcSession final : public Session {
 public:
  GrpcSession(const std::shared_ptr<grpc::Channel>& channel, const std::string& client)
      : call_(client),
        stream_(v1::SessionService::Stub(channel).AsyncSession(&call_.context, &call_.queue,
                                                               &call_)) {}
  ~GrpcSession() override {
    if (!ended_) End().IgnoreError();
  }

  absl::Status Await(const Patience& patience) {
    return call_.Await(patience) ? absl::OkStatus() : End();
  }

  absl::Status Send(const v1::SessionRequest& request, const Patience& patience) override {
    stream_->Write(request, &call_);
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

 private:
  absl::Status End() {
    ended_ = true;
    // This changes nothing for a stream that has already failed, which keeps its own status.
    call_.context.TryCancel();
    if (reading_) call_.Await(nullptr);
    grpc::Status status;
    stream_->Finish(&status, &call_);
    call_.Await(nullptr);
    return call_.Explain(status);
  }

  GrpcCall call_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream_;
  v1::SessionResponse incoming_;
  bool reading_ = false;
  bool ended_ = false;
};

}  // namespace

OpenedSession OpenGrpcSession(const std::shared_ptr<grpc::Channel>& channel,
                              const std::string& client, const Patience& patience) {
  auto session = std::make_unique<GrpcSession>(channel, client);
  WINNOW_RETURN_IF_ERROR(session->Await(patience));
  return session;
}

}  // namespace winnow::client

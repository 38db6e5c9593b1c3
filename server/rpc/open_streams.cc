#include "server/rpc/open_streams.h"

#include "absl/strings/match.h"
#include "grpcpp/server_context.h"

namespace winnow {
namespace {

using grpc::experimental::ServerRpcInfo;

class OpenStream final : public grpc::experimental::Interceptor {
 public:
  OpenStream(std::shared_ptr<Quota> places, grpc::ServerContextBase& context)
      : places_(std::move(places)), context_(context) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    using enum grpc::experimental::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(POST_RECV_INITIAL_METADATA)) {
      const std::string peer = context_.peer();
      place_ = places_->Take({.tenant = peer.substr(0, peer.rfind(':')), .sole_tenant = false});
      if (!place_.ok()) context_.TryCancel();
    }
    batch->Proceed();
  }

 private:
  std::shared_ptr<Quota> places_;
  grpc::ServerContextBase& context_;
  absl::StatusOr<Quota::Hold> place_;
};

}  // namespace

grpc::experimental::Interceptor* OpenStreams::CreateServerInterceptor(ServerRpcInfo* call) {
  const bool open = absl::StartsWith(call->method(), "/grpc.");
  if (!open || call->type() == ServerRpcInfo::Type::UNARY) return nullptr;
  return new OpenStream(places_, *call->server_context());
}

}  // namespace winnow

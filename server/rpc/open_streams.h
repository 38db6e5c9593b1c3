#pragma once

#include "grpcpp/support/server_interceptor.h"
#include "server/engine/tenants/quota.h"

namespace winnow {

// Bounds the streams that need no token: health's Watch, and reflection. Each holds one of gRPC's
// threads. A host gets a fair share of them, and those beyond it are cancelled.
class OpenStreams final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  static constexpr int kMost = 128;

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override;

 private:
  // gRPC may destroy its factories before the last of their interceptors.
  std::shared_ptr<Quota> places_ = std::make_shared<Quota>(Quota::Terms{"streams", "", kMost});
};

}  // namespace winnow

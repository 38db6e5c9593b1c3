#pragma once

#include "absl/synchronization/notification.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "server/engine/engine.h"

namespace winnow {

// gRPC's standard health service, whose own implementation uses the callback API that Poller rules
// out. The service "" is readiness, which draining fails, and "liveness" fails only with the
// device.
class Health final : public grpc::health::v1::Health::Service {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  explicit Health(const Engine& engine) : engine_(engine) {}

  void StopServing() { stopped_.Notify(); }

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* writer) override;

 private:
  Response Answer(const Request& request) const;

  const Engine& engine_;
  absl::Notification stopped_;
};

}  // namespace winnow

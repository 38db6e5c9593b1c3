#pragma once

#include "absl/synchronization/notification.h"
#include "grpc/health/v1/health.grpc.pb.h"

namespace winnow {

// gRPC's standard health service, for the server as a whole. Its own uses the callback API, which
// Poller rules out.
class Health final : public grpc::health::v1::Health::Service {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  void StopServing() { stopped_.Notify(); }

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* writer) override;

 private:
  Response Answer(const Request& request) const;

  absl::Notification stopped_;
};

}  // namespace winnow

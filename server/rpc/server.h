#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/impl/service_type.h"
#include "server/engine/engine.h"

namespace winnow {

// Serves an engine over gRPC, with standard health and reflection.
class RpcServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one, or unix:PATH.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Engine& engine,
                                                          const std::string& address);

  // With the port that was picked.
  const std::string& address() const { return address_; }

  // Reports NOT_SERVING, finishes the requests that were accepted, and closes all streams.
  void Shutdown();

 private:
  explicit RpcServer(Engine& engine) : engine_(engine) {}

  Engine& engine_;
  std::string address_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace winnow

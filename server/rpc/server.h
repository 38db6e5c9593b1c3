#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "server/rpc/services.h"

namespace winnow {

// Serves an engine over gRPC, with standard health and reflection.
class RpcServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one, or unix:PATH. `lanes` may be null.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Engine& engine, LaneServer* lanes,
                                                          const std::string& address);

  // With the port that was picked.
  const std::string& address() const { return address_; }

  // Reports NOT_SERVING, finishes the requests that were accepted, and closes all streams.
  void Shutdown();

 private:
  explicit RpcServer(Engine& engine) : engine_(engine) {}

  Engine& engine_;
  std::string address_;
  Services services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace winnow

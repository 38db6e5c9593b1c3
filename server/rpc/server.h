#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "server/listener.h"
#include "server/rpc/health.h"
#include "server/rpc/services.h"
#include "server/rpc/stream.h"

namespace winnow {

// Serves an engine over gRPC, with standard health and reflection.
class RpcServer {
 public:
  // `lanes` may be null.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Engine& engine, LaneServer* lanes,
                                                          const RpcOptions& options);

  // Reports NOT_SERVING, stops the engine, and closes all streams.
  ~RpcServer();

  // With the port that was picked.
  const std::string& address() const { return listener_->address(); }
  Gate& gate() { return *gate_; }

 private:
  explicit RpcServer(Engine& engine) : engine_(engine) {}

  void AcceptConnection(wire::Descriptor socket);
  // Gives each new session a thread, until the server has shut down.
  void AcceptSessions();

  Engine& engine_;
  std::unique_ptr<Gate> gate_;
  Services services_;
  Health health_{engine_};
  GrpcStream::Service sessions_;
  std::unique_ptr<Poller> poller_;
  std::unique_ptr<grpc::Server> server_;
  std::jthread acceptor_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> connections_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace winnow

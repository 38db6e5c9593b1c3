#pragma once

#include <array>
#include <memory>

#include "server/rpc/gate.h"
#include "server/rpc/poller.h"
#include "server/session.h"
#include "winnow/framing.h"
#include "winnow/v1/session.grpc.pb.h"

namespace winnow {

// One session over gRPC.
class GrpcStream final : public SessionStream {
 public:
  using Service = v1::SessionService::WithRawMethod_Session<v1::SessionService::Service>;

  GrpcStream(Engine& engine, Poller& poller) : engine_(engine), poller_(poller) {}

  // Drives the poller until a client opens the stream. False if the server has shut down.
  bool Accept(Service& service);
  // After that, until the stream ends.
  void Serve(Gate& gate);
  // Or in place of that, by the thread that drives the poller.
  void Cancel();

  bool Read(v1::SessionRequest& request) override;
  bool Write(v1::SessionResponse& response) override;
  Region region() override;

 private:
  // Memory is pinned by the page.
  struct alignas(4096) Pages {
    std::array<std::byte, wire::kStreamRegionBytes> bytes;
  };

  absl::Status ServeCalls(Gate& gate);
  // Only a stream that uses its region has any.
  std::byte* Memory();

  Engine& engine_;
  Poller& poller_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> frames_{&context_};
  Poller::Event ended_;

  std::unique_ptr<Pages> memory_;
  Buffer pinned_;
  size_t filled_ = 0;
};

}  // namespace winnow

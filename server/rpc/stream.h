#pragma once

#include <array>
#include <memory>

#include "server/rpc/poller.h"
#include "server/session.h"
#include "winnow/framing.h"
#include "winnow/v1/session.grpc.pb.h"

namespace winnow {

// One session over gRPC. A thread of its own drives it, and spins for a while before it sleeps.
class GrpcStream final : public SessionStream {
 public:
  using Service = v1::SessionService::WithRawMethod_Session<v1::SessionService::Service>;

  // The poller's queue reports `this` when a client has opened it.
  GrpcStream(Engine& engine, Service& service, Poller& poller);
  ~GrpcStream() override;

  // After that, until the stream ends.
  void Serve();

  bool Read(v1::SessionRequest& request) override;
  bool Write(v1::SessionResponse& response) override;
  Region region() override;

 private:
  // Memory is pinned by the page.
  struct alignas(4096) Pages {
    std::array<std::byte, wire::kStreamRegionBytes> bytes;
  };

  // Only a stream that uses its region has any.
  std::byte* Memory();
  // Takes one event, if there is one by then.
  bool Next(std::chrono::system_clock::time_point deadline);
  // Whether the operation under way succeeded.
  bool Await();

  Engine& engine_;
  Poller& poller_;
  QuietQueue queue_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> frames_{&context_};
  std::optional<bool> succeeded_;
  bool ended_ = false;

  std::unique_ptr<Pages> memory_;
  Buffer pinned_;
  size_t filled_ = 0;
};

}  // namespace winnow

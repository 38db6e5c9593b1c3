// Sessions: over gRPC's own streams, and the tickets for those over shared memory.
#include "server/rpc/services.h"
#include "server/session.h"
#include "winnow/v1/lane.grpc.pb.h"
#include "winnow/v1/session.grpc.pb.h"

namespace winnow {
namespace {

using GrpcStream = grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>;

class Stream final : public SessionStream {
 public:
  explicit Stream(GrpcStream& stream) : stream_(stream) {}
  bool Read(v1::SessionRequest& request) override { return stream_.Read(&request); }
  bool Write(const v1::SessionResponse& response) override { return stream_.Write(response); }

 private:
  GrpcStream& stream_;
};

class Sessions final : public v1::SessionService::Service {
 public:
  explicit Sessions(Engine& engine) : engine_(engine) {}

  grpc::Status Session(grpc::ServerContext* context, GrpcStream* messages) override {
    Stream stream(*messages);
    ServeSession(engine_, stream, Caller(*context));
    return grpc::Status::OK;
  }

 private:
  Engine& engine_;
};

class Tickets final : public v1::LaneService::Service {
 public:
  explicit Tickets(LaneServer* lanes) : lanes_(lanes) {}

  grpc::Status OpenLane(grpc::ServerContext* context, const v1::OpenLaneRequest* /*request*/,
                        v1::OpenLaneResponse* response) override {
    if (lanes_ == nullptr) {
      return {grpc::FAILED_PRECONDITION, "this server has no shared memory (--lane_listen)"};
    }
    const absl::StatusOr<std::string> ticket = lanes_->IssueTicket(Caller(*context).client);
    if (!ticket.ok()) return Refuse(*context, ticket.status());
    response->set_socket(lanes_->socket());
    response->set_ticket(*ticket);
    return grpc::Status::OK;
  }

 private:
  LaneServer* lanes_;
};

}  // namespace

void AddStreamServices(Engine& engine, LaneServer* lanes, Services& services) {
  services.push_back(std::make_unique<Sessions>(engine));
  services.push_back(std::make_unique<Tickets>(lanes));
}

}  // namespace winnow

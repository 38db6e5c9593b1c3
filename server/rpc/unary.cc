// The unary calls, each of which just hands its request on.
#include "server/messages/execute.h"
#include "server/rpc/services.h"
#include "winnow/v1/admin.grpc.pb.h"
#include "winnow/v1/attention.grpc.pb.h"
#include "winnow/v1/cache.grpc.pb.h"
#include "winnow/v1/lane.grpc.pb.h"
#include "winnow/v1/operators.grpc.pb.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

grpc::Status Refuse(grpc::ServerContext& context, const absl::Status& status) {
  // Clients refuse more than 8 KiB of metadata by default.
  constexpr int kMostItemsInTrailer = 1024;
  v1::Error error = wire::ToError(status);
  error.mutable_items()->Truncate(std::min(error.items_size(), kMostItemsInTrailer));
  context.AddTrailingMetadata("winnow-error-bin", error.SerializeAsString());
  return {static_cast<grpc::StatusCode>(error.code()), error.message()};
}

template <typename Generated>
class Forwarder : public Generated::Service {
 public:
  Forwarder(Engine& engine, const Gate& gate) : engine_(engine), gate_(gate) {}

 protected:
  grpc::Status Forward(const char* method, grpc::ServerContext& context,
                       const wire::Message& request, wire::Message& response) {
    absl::StatusOr<CallOptions> call = gate_.Admit(context, method);
    if (!call.ok()) return Refuse(context, call.status());
    // gRPC itself cancels a call whose deadline has passed.
    call->cancelled = [&] { return context.IsCancelled(); };
    absl::Status status = messages::Execute(engine_, request, response, *call);
    if (status.ok() && response.ByteSizeLong() > std::numeric_limits<int>::max()) {
      status =
          absl::ResourceExhaustedError("the reply is over 2 GiB: repeat the call on a session");
    }
    return status.ok() ? grpc::Status::OK : Refuse(context, status);
  }

 private:
  Engine& engine_;
  const Gate& gate_;
};

#define WINNOW_FORWARD(Method)                                                          \
  grpc::Status Method(grpc::ServerContext* context, const v1::Method##Request* request, \
                      v1::Method##Response* response) override {                        \
    return Forward(#Method, *context, *request, *response);                             \
  }

struct Attention final : Forwarder<v1::AttentionService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(Append)
  WINNOW_FORWARD(Attend)
  WINNOW_FORWARD(Step)
  WINNOW_FORWARD(Score)
};

struct Caches final : Forwarder<v1::CacheService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(CreateCache)
  WINNOW_FORWARD(DescribeCache)
  WINNOW_FORWARD(ListCaches)
  WINNOW_FORWARD(DeleteCache)
  WINNOW_FORWARD(CreateSequences)
  WINNOW_FORWARD(ForkSequences)
  WINNOW_FORWARD(TruncateSequences)
  WINNOW_FORWARD(ReserveSequences)
  WINNOW_FORWARD(RenewSequences)
  WINNOW_FORWARD(ReleaseSequences)
  WINNOW_FORWARD(DescribeSequences)
  WINNOW_FORWARD(ReadSequence)
  WINNOW_FORWARD(ReadRepresentations)
};

struct Operators final : Forwarder<v1::OperatorsService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(StoreTensor)
  WINNOW_FORWARD(ReadTensor)
  WINNOW_FORWARD(StorePattern)
  WINNOW_FORWARD(BlockMeans)
  WINNOW_FORWARD(TopK)
  WINNOW_FORWARD(SparseDotProduct)
  WINNOW_FORWARD(SparseDotProductBackward)
  WINNOW_FORWARD(SparseWeightedAverage)
  WINNOW_FORWARD(SparseWeightedAverageBackward)
  WINNOW_FORWARD(ClusterQueries)
  WINNOW_FORWARD(Aggregate)
  WINNOW_FORWARD(Broadcast)
  WINNOW_FORWARD(Softmax)
  WINNOW_FORWARD(SoftmaxBackward)
  WINNOW_FORWARD(SparseAttention)
  WINNOW_FORWARD(SparseAttentionBackward)
  WINNOW_FORWARD(CreateMatrix)
  WINNOW_FORWARD(ReadMatrix)
  WINNOW_FORWARD(WriteMatrix)
  WINNOW_FORWARD(BlockMatmul)
  WINNOW_FORWARD(SampledProduct)
  WINNOW_FORWARD(BlockNorm)
  WINNOW_FORWARD(BlockReplace)
  WINNOW_FORWARD(Prune)
};

struct Admin final : Forwarder<v1::AdminService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(GetStatus)
  WINNOW_FORWARD(ListSequences)
  WINNOW_FORWARD(EvictSequences)
  WINNOW_FORWARD(Drain)
};

#undef WINNOW_FORWARD

class Lanes final : public v1::LaneService::Service {
 public:
  Lanes(LaneServer* lanes, const Gate& gate) : lanes_(lanes), gate_(gate) {}

  grpc::Status OpenLane(grpc::ServerContext* context, const v1::OpenLaneRequest* /*request*/,
                        v1::OpenLaneResponse* response) override {
    const absl::StatusOr<CallOptions> caller = gate_.Admit(*context, "OpenLane");
    if (!caller.ok()) return Refuse(*context, caller.status());
    if (lanes_ == nullptr) {
      return {grpc::FAILED_PRECONDITION, "this server has no shared memory (--lane_listen)"};
    }
    const absl::StatusOr<std::string> ticket = lanes_->IssueTicket(*caller);
    if (!ticket.ok()) return Refuse(*context, ticket.status());
    response->set_socket(lanes_->socket());
    response->set_ticket(*ticket);
    return grpc::Status::OK;
  }

 private:
  LaneServer* lanes_;
  const Gate& gate_;
};

}  // namespace

Services CreateUnaryServices(Engine& engine, const Gate& gate, LaneServer* lanes) {
  Services services;
  services.push_back(std::make_unique<Attention>(engine, gate));
  services.push_back(std::make_unique<Caches>(engine, gate));
  services.push_back(std::make_unique<Operators>(engine, gate));
  services.push_back(std::make_unique<Admin>(engine, gate));
  services.push_back(std::make_unique<Lanes>(lanes, gate));
  return services;
}

}  // namespace winnow

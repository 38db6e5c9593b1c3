// The unary calls, each of which just hands its request on.
#include "server/engine/requests/check.h"
#include "server/messages/execute.h"
#include "server/rpc/services.h"
#include "winnow/v1/admin.grpc.pb.h"
#include "winnow/v1/attention.grpc.pb.h"
#include "winnow/v1/cache.grpc.pb.h"
#include "winnow/v1/lane.grpc.pb.h"
#include "winnow/v1/operators.grpc.pb.h"
#include "winnow/v1/pages.grpc.pb.h"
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

// gRPC receives a plain unary call's message before any handler runs. These are "streamed", so a
// caller whom the gate refuses has sent little.
template <typename Generated>
class Forwarder : public Generated::StreamedUnaryService {
 public:
  Forwarder(Engine& engine, Gate& gate) : engine_(engine), gate_(gate) {}

 protected:
  // `run` takes the request, the response and the call's options.
  template <typename Request, typename Response>
  grpc::Status Serve(const char* method, grpc::ServerContext& context,
                     grpc::ServerUnaryStreamer<Request, Response>& stream, const auto& run) {
    auto admitted = gate_.AdmitUnary(context, method, messages::IsControl(Request::descriptor()));
    if (!admitted.ok()) return Refuse(context, admitted.status());
    RequestMemory memory(engine_.host_memory(), admitted->caller.identity);
    Request request;
    if (!stream.Read(&request)) return {grpc::INTERNAL, "the call has no message that parses"};
    CallOptions call = admitted->caller;
    call.memory = &memory;
    // gRPC itself cancels a call whose deadline has passed.
    call.cancelled = [&] { return context.IsCancelled(); };
    Response response;
    absl::Status status = run(request, response, call);
    if (status.ok() && response.ByteSizeLong() > std::numeric_limits<int>::max()) {
      status =
          absl::ResourceExhaustedError("the reply is over 2 GiB: repeat the call on a session");
    }
    if (!status.ok()) return Refuse(context, status);
    stream.Write(response);
    return grpc::Status::OK;
  }

  auto Execute() {
    return [this](const wire::Message& request, wire::Message& response, const CallOptions& call) {
      return messages::Execute(engine_, request, response, call);
    };
  }

 private:
  Engine& engine_;
  Gate& gate_;
};

#define WINNOW_FORWARD(Method)                                                                 \
  grpc::Status Streamed##Method(                                                               \
      grpc::ServerContext* context,                                                            \
      grpc::ServerUnaryStreamer<v1::Method##Request, v1::Method##Response>* stream) override { \
    return Serve(#Method, *context, *stream, Execute());                                       \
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

struct PageCalls final : Forwarder<v1::PagesService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(AllocatePages)
  WINNOW_FORWARD(StepPages)
  WINNOW_FORWARD(CopyPages)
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

class Lanes final : public Forwarder<v1::LaneService> {
 public:
  Lanes(Engine& engine, Gate& gate, LaneServer* lanes) : Forwarder(engine, gate), lanes_(lanes) {}

  grpc::Status StreamedOpenLane(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::OpenLaneRequest, v1::OpenLaneResponse>* stream) override {
    const auto open = [this](const v1::OpenLaneRequest& /*request*/, v1::OpenLaneResponse& response,
                             const CallOptions& call) -> absl::Status {
      if (lanes_ == nullptr) return Unready("this server has no shared memory (--lane_listen)");
      const CallOptions caller = {
          .client = call.client, .identity = call.identity, .revoked = call.revoked};
      WINNOW_ASSIGN_OR_RETURN(*response.mutable_ticket(), lanes_->IssueTicket(caller));
      response.set_socket(lanes_->socket());
      return absl::OkStatus();
    };
    return Serve("OpenLane", *context, *stream, open);
  }

 private:
  LaneServer* lanes_;
};

}  // namespace

Services CreateUnaryServices(Engine& engine, Gate& gate, LaneServer* lanes) {
  Services services;
  services.push_back(std::make_unique<Attention>(engine, gate));
  services.push_back(std::make_unique<Caches>(engine, gate));
  services.push_back(std::make_unique<PageCalls>(engine, gate));
  services.push_back(std::make_unique<Operators>(engine, gate));
  services.push_back(std::make_unique<Admin>(engine, gate));
  services.push_back(std::make_unique<Lanes>(engine, gate, lanes));
  return services;
}

}  // namespace winnow

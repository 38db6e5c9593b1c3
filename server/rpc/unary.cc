// The unary calls, each of which just hands its request to the engine.
#include "server/rpc/services.h"
#include "winnow/v1/admin.grpc.pb.h"
#include "winnow/v1/attention.grpc.pb.h"
#include "winnow/v1/cache.grpc.pb.h"
#include "winnow/v1/operators.grpc.pb.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

grpc::Status Forward(Engine& engine, grpc::ServerContext& context, const wire::Message& request,
                     wire::Message& response) {
  absl::Status status = engine.Execute(request, response, Caller(context));
  if (status.ok() && response.ByteSizeLong() > std::numeric_limits<int>::max()) {
    status = absl::ResourceExhaustedError("the reply is over 2 GiB: repeat the call on a session");
  }
  return status.ok() ? grpc::Status::OK : Refuse(context, status);
}

template <typename Generated>
class Forwarder : public Generated::Service {
 public:
  explicit Forwarder(Engine& engine) : engine_(engine) {}

 protected:
  Engine& engine_;
};

#define WINNOW_FORWARD(Method)                                                          \
  grpc::Status Method(grpc::ServerContext* context, const v1::Method##Request* request, \
                      v1::Method##Response* response) override {                        \
    return Forward(engine_, *context, *request, *response);                             \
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
  WINNOW_FORWARD(RenewSequences)
  WINNOW_FORWARD(ReleaseSequences)
  WINNOW_FORWARD(DescribeSequences)
  WINNOW_FORWARD(ReadSequence)
  WINNOW_FORWARD(ReadRepresentations)
};

struct Operators final : Forwarder<v1::OperatorsService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(BlockMeans)
  WINNOW_FORWARD(SparseDotProduct)
  WINNOW_FORWARD(TopK)
};

struct Admin final : Forwarder<v1::AdminService> {
  using Forwarder::Forwarder;
  WINNOW_FORWARD(GetStatus)
};

#undef WINNOW_FORWARD

}  // namespace

void AddUnaryServices(Engine& engine, Services& services) {
  services.push_back(std::make_unique<Attention>(engine));
  services.push_back(std::make_unique<Caches>(engine));
  services.push_back(std::make_unique<Operators>(engine));
  services.push_back(std::make_unique<Admin>(engine));
}

}  // namespace winnow

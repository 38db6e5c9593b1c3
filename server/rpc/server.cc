#include "server/rpc/server.h"

#include <sys/resource.h>

#include "grpcpp/alarm.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/resource_quota.h"
#include "server/engine/requests/check.h"
#include "server/rpc/credentials.h"
#include "server/rpc/open_streams.h"
#include "server/threads.h"

namespace winnow {
namespace {

// For replies that are on their way. Idle streams never end by themselves, and take all of it.
constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr int kKeepaliveMilliseconds = 30'000;
// A connection with no call gives its descriptor back after this long.
constexpr int kIdleMilliseconds = 60'000;
// gRPC's threads beyond those of admitted calls: they accept, refuse, and answer health checks.
constexpr int kSpareThreads = 64;

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Engine& engine, LaneServer* lanes,
                                                            const RpcOptions& options) {
  auto rpc = std::unique_ptr<RpcServer>(new RpcServer(engine));
  WINNOW_ASSIGN_OR_RETURN(rpc->gate_, Gate::Create(engine, options));
  WINNOW_ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(options));
  WINNOW_ASSIGN_OR_RETURN(rpc->listener_, Listener::Open("listen", options.address));
  rpc->services_ = CreateUnaryServices(engine, *rpc->gate_, lanes);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  rpc->connections_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  // Clients may ping as often as they like. One that has vanished gives up its streams.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
  builder.SetMaxReceiveMessageSize(engine.options().message_limit());
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(2 * options.max_streams +
                                                               OpenStreams::kMost + kSpareThreads));
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(std::make_unique<OpenStreams>());
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
  for (const auto& service : rpc->services_) builder.RegisterService(service.get());
  builder.RegisterService(&rpc->health_).RegisterService(&rpc->sessions_);
  rpc->poller_ = std::make_unique<Poller>(builder);
  rpc->server_ = builder.BuildAndStart();
  if (rpc->server_ == nullptr) return absl::InternalError("gRPC did not start");
  rpc->acceptor_ = std::jthread(&RpcServer::AcceptSessions, rpc.get());
  rpc->listener_->Start(SOCK_NONBLOCK, std::bind_front(&RpcServer::AcceptConnection, rpc.get()));
  return rpc;
}

void RpcServer::AcceptConnection(wire::Descriptor socket) {
  // A new descriptor is the lowest free one. The last quarter is for lanes, probes and files.
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (std::cmp_greater_equal(socket.get(), limit.rlim_cur / 4 * 3)) return;
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  connection.fd = socket.release();
  connections_->HandleNewConnection(&connection);
}

void RpcServer::AcceptSessions() {
  Threads threads;
  while (true) {
    auto stream = std::make_shared<GrpcStream>(engine_, *poller_);
    if (!stream->Accept(sessions_)) break;
    if (!threads.Start([this, stream](const std::stop_token&) { stream->Serve(*gate_); })) {
      stream->Cancel();
    }
  }
  // The server is shutting down, and sessions need their events until the last has ended.
  while (threads.Reap() > 0) {
    Poller::Event tick;
    grpc::Alarm alarm;
    alarm.Set(poller_->queue(), std::chrono::system_clock::now() + kShutdownGrace / 50, &tick);
    poller_->Drive(tick);
  }
}

RpcServer::~RpcServer() {
  if (server_ == nullptr) return;
  listener_ = nullptr;
  health_.StopServing();
  engine_.Stop();
  server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace winnow

#include "server/rpc/server.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/alarm.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/resource_quota.h"
#include "server/engine/check.h"
#include "server/threads.h"

namespace winnow {
namespace {

// For replies that are on their way. Idle streams never end by themselves, and take all of it.
constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr int kKeepaliveMilliseconds = 30'000;

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Engine& engine, LaneServer* lanes,
                                                            const RpcOptions& options) {
  auto rpc = std::unique_ptr<RpcServer>(new RpcServer(engine));
  WINNOW_ASSIGN_OR_RETURN(rpc->gate_, Gate::Create(options, *engine.options().observer));
  rpc->services_ = CreateUnaryServices(engine, *rpc->gate_, lanes);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const std::string& address = options.address;
  int port = 0;
  builder.AddListeningPort(address, rpc->gate_->credentials(), &port);
  // Otherwise a second server on the same port would start, and take some of this one's clients.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients may ping as often as they like. One that has vanished gives up its streams.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.SetMaxReceiveMessageSize(engine.options().message_limit());
  // A unary call takes a thread, and gRPC keeps two more to accept them.
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(options.max_streams + 2));
  for (const auto& service : rpc->services_) builder.RegisterService(service.get());
  builder.RegisterService(&rpc->health_).RegisterService(&rpc->sessions_);
  rpc->poller_ = std::make_unique<Poller>(builder);
  rpc->server_ = builder.BuildAndStart();
  if (rpc->server_ == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", Quote(address), ": it must be a free HOST:PORT, or unix:PATH",
        options.tls_key.empty()
            ? ""
            : ", and the TLS files must be PEM, with a key that fits the certificate"));
  }
  rpc->address_ = absl::StartsWith(address, "unix:")
                      ? address
                      : absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
  rpc->acceptor_ = std::jthread(&RpcServer::AcceptSessions, rpc.get());
  return rpc;
}

void RpcServer::AcceptSessions() {
  Threads threads;
  while (true) {
    auto stream = std::make_unique<GrpcStream>(engine_, *poller_);
    if (!stream->Accept(sessions_)) break;
    threads.Start([this, own = std::move(stream)](const std::stop_token&) { own->Serve(*gate_); });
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
  health_.StopServing();
  engine_.Stop();
  server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace winnow

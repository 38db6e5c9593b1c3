#include "connection.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "call.h"
#include "grpcpp/grpcpp.h"
#include "winnow/random.h"
#include "winnow/read_file.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

absl::Status CheckOptions(const ClientOptions& options) {
  if (!(options.timeout.count() > 0 && options.retry_for.count() >= 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "timeout is %g seconds and retry_for %g: they must be above 0 and at least 0",
        options.timeout.count(), options.retry_for.count()));
  }
  if (!(options.keepalive.count() >= 1 && options.keepalive.count() <= 86'400)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "keepalive is %g seconds, and must be from 1 to 86400", options.keepalive.count()));
  }
  if (options.max_in_flight < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("max_in_flight is %d, and must be at least 1", options.max_in_flight));
  }
  if (std::ranges::all_of(absl::StripAsciiWhitespace(options.token), absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("token must be one word of printable ASCII");
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const ClientOptions& options,
                                           const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC's own pauses grow to two minutes, during which a restarted server would seem dead.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // gRPC would keep a copy of what was sent, to retry it. Call does that itself.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise all of a process's clients would queue on one TCP connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Despite its name, the third limits an attempt to connect.
  for (const char* wait : {GRPC_ARG_KEEPALIVE_TIME_MS, GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                           GRPC_ARG_MIN_RECONNECT_BACKOFF_MS}) {
    arguments.SetInt(wait, static_cast<int>(options.keepalive.count() * 1000));
  }
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (options.tls && !options.tls->server_name.empty()) {
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  }
  return grpc::CreateCustomChannel(address, credentials, arguments);
}

}  // namespace

absl::StatusOr<Credentials> CredentialsFor(const ClientOptions& options) {
  WINNOW_RETURN_IF_ERROR(CheckOptions(options));
  if (!options.tls) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions pem;
  WINNOW_ASSIGN_OR_RETURN(pem.pem_root_certs, ReadSetting("tls.ca", options.tls->ca));
  WINNOW_ASSIGN_OR_RETURN(pem.pem_cert_chain,
                          ReadSetting("tls.certificate", options.tls->certificate));
  WINNOW_ASSIGN_OR_RETURN(pem.pem_private_key, ReadSetting("tls.key", options.tls->key));
  if (pem.pem_cert_chain.empty() == pem.pem_private_key.empty()) return grpc::SslCredentials(pem);
  return absl::InvalidArgumentError("tls must have both a certificate and a key, or neither");
}

Connection::Connection(std::string address, ClientOptions options, const Credentials& credentials)
    : address_(std::move(address)),
      options_(std::move(options)),
      endpoint_{OpenChannel(address_, options_, credentials), RandomHex(kKeyDigits),
                std::string(absl::StripAsciiWhitespace(options_.token))} {}

absl::StatusOr<v1::SessionResponse> Connection::Call(v1::SessionRequest& request, Effort effort) {
  client::Call call(*this, request, effort);
  call.Start({});
  return call.Finish();
}

OpenedSession Connection::Take(Effort effort, const Patience& patience) {
  const bool lane = UsesLane(effort);
  if (absl::MutexLock lock(&mutex_); !idle_[lane].empty()) {
    std::unique_ptr<Session> session = std::move(idle_[lane].back());
    idle_[lane].pop_back();
    return session;
  }
  return (lane ? OpenLaneSession : OpenGrpcSession)(endpoint_, patience);
}

void Connection::Return(Effort effort, std::unique_ptr<Session> session) {
  absl::MutexLock lock(&mutex_);
  if (!closed_) idle_[UsesLane(effort)].push_back(std::move(session));
}

void Connection::DropIdleSessions() {
  absl::MutexLock lock(&mutex_);
  idle_ = {};
}

void Connection::Close() {
  closed_ = true;
  DropIdleSessions();
}

}  // namespace winnow::client

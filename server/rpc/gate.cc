#include "server/rpc/gate.h"

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "server/engine/check.h"
#include "server/session.h"
#include "winnow/read_file.h"
#include "winnow/resolve.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

absl::Status CheckExposure(const RpcOptions& options) {
  if (!options.tokens.empty() || !options.tls_client_ca.empty() || options.allow_unauthenticated ||
      absl::StartsWith(options.address, "unix:") ||
      absl::StartsWith(options.address, "unix-abstract:")) {
    return absl::OkStatus();
  }
  const auto is_loopback = [](const std::string& number) {
    return absl::StartsWith(number, "127.") || number == "::1";
  };
  const std::set<std::string> numbers = Resolve(HostOf(options.address));
  if (!numbers.empty() && std::ranges::all_of(numbers, is_loopback)) return absl::OkStatus();
  return Invalid(
      "listen is %s, which is not loopback: that needs --tokens, --tls_client_ca or "
      "--allow_unauthenticated",
      Quote(options.address));
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const RpcOptions& options) {
  WINNOW_ASSIGN_OR_RETURN(const auto chain,
                          ReadSetting("tls_certificate", options.tls_certificate));
  WINNOW_ASSIGN_OR_RETURN(const auto key, ReadSetting("tls_key", options.tls_key));
  WINNOW_ASSIGN_OR_RETURN(const auto roots, ReadSetting("tls_client_ca", options.tls_client_ca));
  if (chain.empty() && key.empty() && roots.empty()) return grpc::InsecureServerCredentials();
  if (chain.empty() || key.empty())
    return Invalid("TLS needs both --tls_certificate and --tls_key");
  grpc::SslServerCredentialsOptions tls(
      roots.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = roots;
  tls.pem_key_cert_pairs.push_back({key, chain});
  return grpc::SslServerCredentials(tls);
}

absl::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Create(const RpcOptions& options, Observer& observer) {
  WINNOW_RETURN_IF_ERROR(CheckRange("max_streams", options.max_streams, 1, 1 << 20));
  WINNOW_RETURN_IF_ERROR(CheckExposure(options));
  std::unique_ptr<Gate> gate(new Gate(options.max_streams, observer));
  WINNOW_ASSIGN_OR_RETURN(gate->credentials_, CredentialsFor(options));
  if (options.tokens.empty()) return gate;
  WINNOW_ASSIGN_OR_RETURN(const std::string text, ReadSetting("tokens", options.tokens));
  absl::StatusOr<Tokens> tokens = Tokens::Parse(text);
  if (!tokens.ok()) return Invalid("tokens: %s: %s", options.tokens, tokens.status().message());
  gate->tokens_ = *std::move(tokens);
  return gate;
}

absl::StatusOr<CallOptions> Gate::Admit(const grpc::ServerContext& context,
                                        const std::string& method) const {
  std::optional<Identity> identity = Identity();
  if (tokens_) {
    constexpr absl::string_view kScheme = "Bearer ";
    const absl::string_view given = Metadata(context, wire::kAuthorizationKey);
    if (!absl::StartsWithIgnoreCase(given, kScheme)) {
      return Refuse(method, absl::UnauthenticatedError("this server needs a bearer token"));
    }
    identity = tokens_->Identify(given.substr(kScheme.size()));
    if (!identity) return Refuse(method, absl::UnauthenticatedError("the token is unknown"));
  }
  const absl::string_view name = Metadata(context, wire::kClientKey);
  return CallOptions{
      .client = absl::HashOf(identity->tenant, name.empty() ? context.peer() : std::string(name)),
      .identity = *identity};
}

absl::StatusOr<CallOptions> Gate::OpenStream(const grpc::ServerContext& context) {
  WINNOW_ASSIGN_OR_RETURN(CallOptions caller, Admit(context, kSessionMethod));
  absl::MutexLock lock(&mutex_);
  if (auto room = CheckLimit("streams", streams_ + 1, max_streams_, "max_streams"); !room.ok()) {
    return Refuse(kSessionMethod, room);
  }
  observer_.OnStreams(++streams_);
  return caller;
}

void Gate::CloseStream() {
  absl::MutexLock lock(&mutex_);
  observer_.OnStreams(--streams_);
}

absl::Status Gate::Refuse(const std::string& method, absl::Status status) const {
  observer_.OnRequest(method, status.code(), Seconds(0));
  return status;
}

}  // namespace winnow

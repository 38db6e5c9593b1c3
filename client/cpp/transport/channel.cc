#include "transport/channel.h"

#include <cstdlib>

#include "absl/strings/str_split.h"
#include "grpcpp/grpcpp.h"
#include "winnow/address.h"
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

bool BypassesProxy(const std::string& host) {
  if (host == "localhost" ||
      (IsLoopback(host) && std::ranges::none_of(host, absl::ascii_isalpha))) {
    return true;
  }
  for (const char* variable : {"no_grpc_proxy", "no_proxy", "NO_PROXY"}) {
    const char* list = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): as gRPC does.
    for (absl::string_view entry : absl::StrSplit(absl::NullSafeStringView(list), ',')) {
      entry = absl::StripPrefix(absl::StripPrefix(absl::StripAsciiWhitespace(entry), "*."), ".");
      if (entry.empty()) continue;
      if (entry == "*" || absl::EndsWithIgnoreCase("." + host, absl::StrCat(".", entry))) {
        return true;
      }
    }
  }
  return false;
}

std::shared_ptr<grpc::Channel> OpenChannel(const Route& route, const ClientOptions& options,
                                           const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would keep a copy of what was sent, to retry it. Call does that itself.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise all of a process's clients would queue on one TCP connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (route.bypasses_proxy) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto set_to_keepalive = [&](const char* name, double part) {
    arguments.SetInt(name, static_cast<int>(part * options.keepalive.count() * 1000));
  };
  set_to_keepalive(GRPC_ARG_KEEPALIVE_TIME_MS, kSilenceBeforePing);
  set_to_keepalive(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 1 - kSilenceBeforePing);
  // Despite its name, this limits an attempt to connect.
  set_to_keepalive(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (options.tls && !options.tls->server_name.empty()) {
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  }
  return grpc::CreateCustomChannel(route.address, credentials, arguments);
}

}  // namespace winnow::client

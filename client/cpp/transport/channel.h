// gRPC's channel to one server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/security/credentials.h"
#include "winnow/types.h"

namespace winnow::client {

using Credentials = std::shared_ptr<grpc::ChannelCredentials>;

// A server is pinged once it has been silent for this part of `keepalive`, and has the rest to
// answer.
inline constexpr double kSilenceBeforePing = 0.25;

// Also checks the rest of the options.
absl::StatusOr<Credentials> CredentialsFor(const ClientOptions& options);

// Whether it is loopback or in `no_proxy`. gRPC would use a proxy for the first, and sees only the
// numbers of a name.
bool BypassesProxy(const std::string& host);

struct Route {
  std::string address;
  bool bypasses_proxy = false;
};

std::shared_ptr<grpc::Channel> OpenChannel(const Route& route, const ClientOptions& options,
                                           const Credentials& credentials);

}  // namespace winnow::client

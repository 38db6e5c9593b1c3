#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "server/rpc/options.h"

namespace winnow {

// With TLS, they follow the files as those change.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const RpcOptions& options);

}  // namespace winnow

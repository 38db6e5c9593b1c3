// What every service reads from a call's context, or leaves in it.
#include "absl/hash/hash.h"
#include "server/rpc/services.h"
#include "winnow/wire.h"

namespace winnow {

CallOptions Caller(grpc::ServerContext& context) {
  const auto& metadata = context.client_metadata();
  const auto named = metadata.find(wire::kClientKey);
  const std::string client = named == metadata.end()
                                 ? context.peer()
                                 : std::string(named->second.begin(), named->second.end());
  // gRPC itself cancels a call whose deadline has passed.
  return {.cancelled = [&context] { return context.IsCancelled(); },
          .client = absl::HashOf(client)};
}

grpc::Status Refuse(grpc::ServerContext& context, const absl::Status& status) {
  // Clients refuse more than 8 KiB of metadata by default.
  constexpr int kMostItemsInTrailer = 1024;
  v1::Error error = wire::ToError(status);
  error.mutable_items()->Truncate(std::min(error.items_size(), kMostItemsInTrailer));
  context.AddTrailingMetadata("winnow-error-bin", error.SerializeAsString());
  return {static_cast<grpc::StatusCode>(error.code()), error.message()};
}

}  // namespace winnow

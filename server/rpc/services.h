#pragma once

#include <memory>
#include <vector>

#include "grpcpp/grpcpp.h"
#include "grpcpp/impl/service_type.h"
#include "server/engine/engine.h"
#include "server/lane/server.h"

namespace winnow {

using Services = std::vector<std::unique_ptr<grpc::Service>>;

void AddUnaryServices(Engine& engine, Services& services);
// `lanes` may be null.
void AddStreamServices(Engine& engine, LaneServer* lanes, Services& services);

// Who is calling, and whether they still wait.
CallOptions Caller(grpc::ServerContext& context);
// Ends a unary call with this error.
grpc::Status Refuse(grpc::ServerContext& context, const absl::Status& status);

}  // namespace winnow

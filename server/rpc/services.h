#pragma once

#include <memory>
#include <vector>

#include "grpcpp/grpcpp.h"
#include "grpcpp/impl/service_type.h"
#include "server/engine/engine.h"
#include "server/lane/server.h"

namespace winnow {

using Services = std::vector<std::unique_ptr<grpc::Service>>;

// All but SessionService. `lanes` may be null.
Services CreateUnaryServices(Engine& engine, LaneServer* lanes);

// As in CallOptions.
uint64_t ClientOf(const grpc::ServerContext& context);

}  // namespace winnow

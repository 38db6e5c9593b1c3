#pragma once

#include <memory>
#include <vector>

#include "grpcpp/impl/service_type.h"
#include "server/engine/engine.h"
#include "server/lane/server.h"
#include "server/rpc/gate.h"

namespace winnow {

using Services = std::vector<std::unique_ptr<grpc::Service>>;

// All but SessionService. `lanes` may be null.
Services CreateUnaryServices(Engine& engine, Gate& gate, LaneServer* lanes);

}  // namespace winnow

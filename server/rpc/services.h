#pragma once

#include <memory>
#include <vector>

#include "grpcpp/grpcpp.h"
#include "grpcpp/impl/service_type.h"
#include "server/engine/engine.h"

namespace winnow {

std::vector<std::unique_ptr<grpc::Service>> CreateUnaryServices(Engine& engine);
std::unique_ptr<grpc::Service> CreateSessionService(Engine& engine);

}  // namespace winnow

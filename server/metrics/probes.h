#pragma once

#include <CivetServer.h>

#include <memory>
#include <string>

#include "server/engine/engine.h"

namespace winnow {

// Answers /livez and /readyz in plain HTTP, for those who have no certificate. They tell nothing
// but the server's health.
class Probes final : public CivetHandler {
 public:
  explicit Probes(const Engine& engine) : engine_(engine) {}

  // On HOST:PORT. Returns the port.
  absl::StatusOr<int> Serve(const std::string& address);

  using CivetHandler::handleGet;
  bool handleGet(CivetServer* server, mg_connection* connection) override;

 private:
  const Engine& engine_;
  std::unique_ptr<CivetServer> server_;
};

}  // namespace winnow

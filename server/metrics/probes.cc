#include "server/metrics/probes.h"

#include "server/engine/check.h"

namespace winnow {

absl::StatusOr<int> Probes::Serve(const std::string& address) {
  try {
    server_ = std::make_unique<CivetServer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "4", "request_timeout_ms", "1000"});
  } catch (const CivetException&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve health on ", Quote(address), ": it must be a free HOST:PORT"));
  }
  server_->addHandler("/livez$|/readyz$", this);
  return server_->getListeningPorts().front();
}

bool Probes::handleGet(CivetServer* /*server*/, mg_connection* connection) {
  const bool liveness = absl::string_view(mg_get_request_info(connection)->local_uri) == "/livez";
  const bool ok = (liveness ? engine_.health() : engine_.readiness()).ok();
  ok ? mg_send_http_ok(connection, "text/plain", 0)
     : mg_send_http_error(connection, 503, "NOT_SERVING");
  return true;
}

}  // namespace winnow

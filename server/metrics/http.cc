#include "server/metrics/http.h"

#include <microhttpd.h>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr unsigned kMostConnections = 64;
constexpr unsigned kSilentSeconds = 2;

MHD_Result AnswerRequest(void* handler, MHD_Connection* connection, const char* path,
                         const char* /*method*/, const char* /*version*/, const char* /*body*/,
                         size_t* /*body_bytes*/, void** /*state*/) {
  auto [status, text] = (*static_cast<HttpServer::Handler*>(handler))(path);
  MHD_Response* response =
      MHD_create_response_from_buffer(text.size(), text.data(), MHD_RESPMEM_MUST_COPY);
  // Prometheus wants to know the format's version.
  MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
  const MHD_Result result = MHD_queue_response(connection, status, response);
  MHD_destroy_response(response);
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(absl::string_view flag,
                                                              const std::string& address,
                                                              Handler handler) {
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(handler)));
  WINNOW_ASSIGN_OR_RETURN(server->listener_, Listener::Open(flag, address));
  server->daemon_ = MHD_start_daemon(
      MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, 0, nullptr, nullptr,
      AnswerRequest, &server->handler_, MHD_OPTION_CONNECTION_LIMIT, kMostConnections,
      MHD_OPTION_CONNECTION_TIMEOUT, kSilentSeconds, MHD_OPTION_END);
  if (server->daemon_ == nullptr) return absl::InternalError("libmicrohttpd did not start");
  server->listener_->Start(SOCK_NONBLOCK, [daemon = server->daemon_](wire::Descriptor socket) {
    const sockaddr anyone = {};
    MHD_add_connection(daemon, socket.release(), &anyone, sizeof anyone);
  });
  return server;
}

HttpServer::~HttpServer() {
  listener_ = nullptr;
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace winnow

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/listener.h"

struct MHD_Daemon;

namespace winnow {

// Answers in plain HTTP, with text.
class HttpServer {
 public:
  struct Page {
    unsigned status = 404;
    std::string text;
  };
  using Handler = std::function<Page(absl::string_view path)>;

  // The first two are as for a Listener.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(absl::string_view flag,
                                                           const std::string& address,
                                                           Handler handler);
  ~HttpServer();

  const std::string& address() const { return listener_->address(); }

 private:
  explicit HttpServer(Handler handler) : handler_(std::move(handler)) {}

  Handler handler_;
  MHD_Daemon* daemon_ = nullptr;
  std::unique_ptr<Listener> listener_;
};

}  // namespace winnow

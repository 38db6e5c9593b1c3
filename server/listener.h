#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "winnow/unix_socket.h"

namespace winnow {

// Accepts connections for any of the server's protocols. gRPC's own listener would take over a
// live server's Unix socket, open IPv6 beside 0.0.0.0, and stop for good when descriptors run out.
class Listener {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one, unix:PATH or unix-abstract:NAME.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(absl::string_view flag,
                                                        const std::string& address);
  ~Listener();

  // With the port that was picked.
  const std::string& address() const { return address_; }
  // For a Unix socket, as wire::ConnectTo takes it from any working directory.
  const std::string& unix_name() const { return unix_name_; }

  // Gives `take` each connection, on a thread of its own. `flags` are accept4()'s.
  void Start(int flags, const std::function<void(wire::Descriptor)>& take);

 private:
  Listener() = default;

  absl::Status BindUnix(absl::string_view address);
  absl::Status BindTcp(absl::string_view flag, absl::string_view address);

  std::string address_;
  std::string unix_name_;
  std::vector<wire::Descriptor> sockets_;
  std::vector<std::jthread> acceptors_;
};

}  // namespace winnow

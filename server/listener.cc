#include "server/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <filesystem>

#include "server/engine/requests/check.h"
#include "winnow/address.h"

namespace winnow {
namespace {

// Until descriptors are free again, connections wait in the kernel.
constexpr std::chrono::milliseconds kAcceptPause(10);

// On a numeric address. A port of 0 becomes the one that was picked. Null on an error.
wire::Descriptor ListenOnNumber(const std::string& number, int& port) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(number.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  wire::Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (socket.get() < 0) return {};
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  if (found->ai_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), found->ai_addr, &found->ai_addrlen) != 0) {
    return {};
  }
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  port = ntohs(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port);
  return socket;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(absl::string_view flag,
                                                         const std::string& address) {
  std::unique_ptr<Listener> listener(new Listener);
  WINNOW_RETURN_IF_ERROR(IsUnixAddress(address) ? listener->BindUnix(address)
                                                : listener->BindTcp(flag, address));
  return listener;
}

absl::Status Listener::BindUnix(absl::string_view address) {
  address_ = std::string(address);
  std::string name;
  if (absl::ConsumePrefix(&address, "unix-abstract:")) {
    name = absl::StrCat("@", address);
  } else {
    std::error_code ignored;
    name = std::filesystem::absolute(std::string(absl::StripPrefix(address, "unix:")), ignored);
    // A server that was killed leaves its socket behind.
    if (std::filesystem::is_socket(name, ignored) &&
        absl::IsUnavailable(wire::ConnectTo(name).status())) {
      unlink(name.c_str());
    }
  }
  WINNOW_ASSIGN_OR_RETURN(sockets_.emplace_back(), wire::ListenOn(name));
  unix_name_ = name;
  return absl::OkStatus();
}

absl::Status Listener::BindTcp(absl::string_view flag, absl::string_view address) {
  WINNOW_ASSIGN_OR_RETURN(HostPort place, HostPort::Parse(flag, address));
  const std::string what = "cannot listen on " + Quote(address);
  absl::Status failure = absl::NotFoundError(what + ": its host is unknown");
  for (const std::string& number : Resolve(place.host)) {
    if (wire::Descriptor socket = ListenOnNumber(number, place.port); socket.get() >= 0) {
      sockets_.push_back(std::move(socket));
      continue;
    }
    // A name such as localhost may also have an address of a family that is turned off.
    const int error = errno;
    failure = absl::ErrnoToStatus(error, what);
    if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) return failure;
  }
  address_ = place.ToString();
  return sockets_.empty() ? failure : absl::OkStatus();
}

void Listener::Start(int flags, const std::function<void(wire::Descriptor)>& take) {
  for (const wire::Descriptor& socket : sockets_) {
    acceptors_.emplace_back([=, &socket](const std::stop_token& stop) {
      const std::stop_callback wake(stop, [&] { shutdown(socket.get(), SHUT_RDWR); });
      while (!stop.stop_requested()) {
        wire::Descriptor connection(accept4(socket.get(), nullptr, nullptr, flags | SOCK_CLOEXEC));
        connection.get() < 0 ? std::this_thread::sleep_for(kAcceptPause)
                             : take(std::move(connection));
      }
    });
  }
}

Listener::~Listener() {
  if (!unix_name_.empty() && unix_name_.front() != '@') unlink(unix_name_.c_str());
}

}  // namespace winnow

#include "winnow/unix_socket.h"

#include <poll.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace winnow::wire {
namespace {

constexpr int kNoteMilliseconds = 10'000;
constexpr size_t kLongestNote = 512;

absl::StatusOr<Descriptor> Open(const std::string& name,
                                int (*attach)(int, const sockaddr*, socklen_t), const char* doing) {
  const std::string what = absl::StrFormat("cannot %s \"%s\"", doing, absl::CEscape(name));
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (name.empty() || name.size() >= sizeof address.sun_path) {
    return absl::InvalidArgumentError(absl::StrFormat("%s: a socket's name has 1 to %d bytes", what,
                                                      sizeof address.sun_path - 1));
  }
  name.copy(address.sun_path, name.size());
  if (name.front() == '@') address.sun_path[0] = '\0';
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (socket.get() < 0 || attach(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                                 offsetof(sockaddr_un, sun_path) + name.size()) != 0) {
    return absl::ErrnoToStatus(errno, what);
  }
  return socket;
}

// A message with room for one file descriptor.
struct Envelope {
  explicit Envelope(std::string& text) : data{text.data(), text.size()} {}

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control{};
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

}  // namespace

absl::StatusOr<Descriptor> ListenOn(const std::string& name) {
  const auto attach = [](int socket, const sockaddr* address, socklen_t size) {
    return bind(socket, address, size) == 0 ? listen(socket, SOMAXCONN) : -1;
  };
  return Open(name, attach, "listen on");
}

absl::StatusOr<Descriptor> ConnectTo(const std::string& name) {
  return Open(name, connect, "connect to");
}

void SendNote(int socket, const std::string& text, int file) {
  std::string sent = text.substr(0, kLongestNote);
  Envelope envelope(sent);
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &file, sizeof file);
  if (file < 0) envelope.header.msg_controllen = 0;
  sendmsg(socket, &envelope.header, MSG_NOSIGNAL);
}

Note ReceiveNote(int socket) {
  pollfd waiting = {.fd = socket, .events = POLLIN};
  TEMP_FAILURE_RETRY(poll(&waiting, 1, kNoteMilliseconds));
  std::string text(kLongestNote, '\0');
  Envelope envelope(text);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size <= 0) return {};
  int file = -1;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
      control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&file, CMSG_DATA(control), sizeof file);
  }
  return {text.substr(0, size), Descriptor(file)};
}

}  // namespace winnow::wire

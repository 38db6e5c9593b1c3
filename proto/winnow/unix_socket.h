// The socket calls with which a lane is opened.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace winnow::wire {

// Closes a file descriptor when it goes.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// A name is a path, or "@" and an abstract name.
absl::StatusOr<Descriptor> ListenOn(const std::string& name);
absl::StatusOr<Descriptor> ConnectTo(const std::string& name);

// Some text, which must not be empty, and perhaps a file with it.
struct Note {
  std::string text;
  Descriptor file;
};
void SendNote(int socket, const std::string& text, int file = -1);
// Its text is empty if the socket closed, or nothing came for ten seconds.
Note ReceiveNote(int socket);

}  // namespace winnow::wire

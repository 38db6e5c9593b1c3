#pragma once

#include <string>

namespace winnow {

struct RpcOptions {
  // HOST:PORT, where port 0 picks a free one, or unix:PATH.
  std::string address = "127.0.0.1:50051";
  // Paths, each of which may be empty.
  std::string tokens;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_client_ca;
  // Lets `address` be beyond loopback with neither tokens nor client certificates.
  bool allow_unauthenticated = false;
  // The most sessions, and apart from those the most unary calls.
  int max_streams = 1024;
};

}  // namespace winnow

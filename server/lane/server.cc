#include "server/lane/server.h"

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "server/engine/check.h"
#include "server/lane/lane.h"
#include "server/threads.h"
#include "winnow/random.h"

namespace winnow {
namespace {

constexpr int64_t kMiB = 1 << 20;

absl::StatusOr<std::string> SocketName(absl::string_view address) {
  if (address == "auto") return "@winnow-" + RandomHex(16);
  if (!absl::ConsumePrefix(&address, "unix:")) {
    return Invalid("lane_listen is %s, and must be auto, unix:PATH or empty", Quote(address));
  }
  // Clients have other working directories.
  std::error_code ignored;
  std::string path = std::filesystem::absolute(std::string(address), ignored);
  // A server that was killed leaves its socket behind.
  if (std::filesystem::is_socket(path, ignored) && !wire::ConnectTo(path).ok())
    unlink(path.c_str());
  return path;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LaneServer>> LaneServer::Start(Engine& engine, LaneOptions options) {
  WINNOW_RETURN_IF_ERROR(
      CheckRange("lane_size, in bytes,", options.region_bytes, 4 * kMiB, 4096 * kMiB));
  WINNOW_RETURN_IF_ERROR(CheckRange("max_lanes", options.max_lanes, 1, 4096));
  WINNOW_ASSIGN_OR_RETURN(std::string name, SocketName(options.address));
  WINNOW_ASSIGN_OR_RETURN(wire::Descriptor listener, wire::ListenOn(name));
  return std::unique_ptr<LaneServer>(
      new LaneServer(engine, std::move(options), std::move(name), std::move(listener)));
}

LaneServer::LaneServer(Engine& engine, LaneOptions options, std::string name,
                       wire::Descriptor listener)
    : engine_(engine),
      options_(std::move(options)),
      name_(std::move(name)),
      listener_(std::move(listener)),
      tickets_(engine.options(), options_.max_lanes),
      acceptor_([this](const std::stop_token& stop) { Accept(stop); }) {}

LaneServer::~LaneServer() {
  acceptor_.request_stop();
  shutdown(listener_.get(), SHUT_RDWR);
  if (name_.front() != '@') unlink(name_.c_str());
}

void LaneServer::Accept(const std::stop_token& stop) {
  Threads threads;
  while (!stop.stop_requested()) {
    wire::Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    // Out of descriptors, this would otherwise spin.
    if (socket.get() < 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    // Those who have yet to show a ticket are bounded too.
    if (socket.get() < 0 || std::cmp_greater(threads.Reap(), 2 * options_.max_lanes)) continue;

    threads.Start([this, socket = std::move(socket)](const std::stop_token& closing) {
      // This ends every wait, but lets a reply through.
      const std::stop_callback close(closing, [&] { shutdown(socket.get(), SHUT_RD); });
      if (const absl::Status status = Serve(socket.get()); !status.ok()) {
        wire::SendNote(socket.get(), std::string(status.message()));
      }
    });
  }
}

absl::Status LaneServer::Serve(int socket) {
  const std::optional<CallOptions> caller = tickets_.Redeem(wire::ReceiveNote(socket).text);
  if (!caller) return absl::PermissionDeniedError("the ticket is unknown, used or expired");
  const absl::Cleanup close = [this] { tickets_.Close(); };
  return ServeLane(engine_, socket, options_.region_bytes, *caller);
}

}  // namespace winnow

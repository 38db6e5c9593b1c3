#include "server/lane/server.h"

#include "server/engine/requests/check.h"
#include "server/lane/lane.h"
#include "winnow/address.h"
#include "winnow/random.h"

namespace winnow {

absl::StatusOr<std::unique_ptr<LaneServer>> LaneServer::Start(Engine& engine, LaneOptions options) {
  constexpr int64_t kMiB = 1 << 20;
  WINNOW_RETURN_IF_ERROR(
      CheckRange("lane_size, in bytes,", options.region_bytes, 4 * kMiB, 4096 * kMiB));
  WINNOW_RETURN_IF_ERROR(CheckRange("max_lanes", options.max_lanes, 1, 4096));
  const std::string address =
      options.address == "auto" ? "unix-abstract:winnow-" + RandomHex(16) : options.address;
  if (!IsUnixAddress(address)) {
    return Invalid("lane_listen is %s, and must be auto, unix:PATH or empty", Quote(address));
  }
  WINNOW_ASSIGN_OR_RETURN(auto listener, Listener::Open("lane_listen", address));
  return std::unique_ptr<LaneServer>(
      new LaneServer(engine, std::move(options), std::move(listener)));
}

LaneServer::LaneServer(Engine& engine, LaneOptions options, std::unique_ptr<Listener> listener)
    : engine_(engine),
      options_(std::move(options)),
      lanes_(engine, {"lanes", "max_lanes", options_.max_lanes},
             options_.region_bytes + SessionTable::kThreadBytes, &Observer::OnLanes),
      listener_(std::move(listener)) {
  listener_->Start(0, [this](wire::Descriptor socket) { Accept(std::move(socket)); });
}

void LaneServer::Accept(wire::Descriptor socket) {
  // Those who have yet to show a ticket are bounded too.
  if (std::cmp_greater(threads_.Reap(), 2 * options_.max_lanes)) return;
  threads_.Start([this, socket = std::move(socket)](const std::stop_token& closing) {
    // This ends every wait, but lets a reply through.
    const std::stop_callback close(closing, [&] { shutdown(socket.get(), SHUT_RD); });
    if (const absl::Status status = Serve(socket.get()); !status.ok()) {
      wire::SendNote(socket.get(), std::string(status.message()));
    }
  });
}

absl::Status LaneServer::Serve(int socket) {
  const std::optional<LaneTickets::Holder> holder = tickets_.Redeem(wire::ReceiveNote(socket).text);
  if (!holder) return absl::PermissionDeniedError("the ticket is unknown, used or expired");
  holder->place->Occupy([=] { shutdown(socket, SHUT_RD); });
  return ServeLane(engine_, socket, options_.region_bytes, *holder->place, holder->caller);
}

}  // namespace winnow

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "grpc_call.h"
#include "winnow/lane_end.h"
#include "winnow/status_macros.h"
#include "winnow/v1/lane.grpc.pb.h"

namespace winnow::client {
namespace {

class LaneSession final : public Session {
 public:
  LaneSession(wire::Descriptor socket, std::unique_ptr<wire::LaneEnd> end)
      : socket_(std::move(socket)), end_(std::move(end)) {}

  absl::Status Send(const v1::SessionRequest& request, size_t /*used*/,
                    const Patience& patience) override {
    absl::Status status = end_->Send(request, patience);
    // A server that refuses a message says why before it closes the lane.
    if (v1::SessionResponse reason; absl::IsUnavailable(status) && Receive(reason, patience).ok()) {
      return wire::FromError(reason.error());
    }
    return status;
  }
  absl::Status Receive(v1::SessionResponse& response, const Patience& patience) override {
    return end_->Receive(response, std::numeric_limits<int>::max(), patience);
  }
  bool Readable() override { return end_->readable() || end_->abandoned(); }

  std::span<std::byte> region() override { return end_->region(); }
  // Two must fit.
  int64_t part_bytes() const override {
    return std::min<int64_t>(std::bit_floor(end_->region().size()) / 2, 4 * kSmallPartBytes);
  }
  // Once the server has taken the last part, it is done with the one before.
  absl::StatusOr<size_t> PlacePart(const Patience& patience) override {
    WINNOW_RETURN_IF_ERROR(end_->Drain(patience));
    return part_offset_ = part_bytes() - part_offset_;
  }

 private:
  wire::Descriptor socket_;
  std::unique_ptr<wire::LaneEnd> end_;
  size_t part_offset_ = 0;
};

absl::StatusOr<v1::OpenLaneResponse> GetTicket(const Endpoint& endpoint, const Patience& patience) {
  GrpcCall call(endpoint);
  v1::OpenLaneResponse response;
  grpc::Status status;
  const auto reader =
      v1::LaneService::Stub(endpoint.channel).AsyncOpenLane(&call.context, {}, &call.queue);
  reader->Finish(&response, &status, &call);
  if (!call.Await(patience) || !status.ok()) return call.Explain(status);
  if (response.ticket().size() == lane::kTicketBytes) return response;
  return absl::DataLossError("the server's ticket is malformed");
}

}  // namespace

OpenedSession OpenLaneSession(const Endpoint& endpoint, const Patience& patience) {
  WINNOW_ASSIGN_OR_RETURN(const v1::OpenLaneResponse ticket, GetTicket(endpoint, patience));
  absl::StatusOr<wire::Descriptor> socket = wire::ConnectTo(ticket.socket());
  if (!socket.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "shared memory needs a server on this host whose --lane_listen can be reached: ",
        socket.status().message()));
  }
  wire::SendNote(socket->get(), ticket.ticket());
  const wire::Note answer = wire::ReceiveNote(socket->get());
  if (answer.file.get() < 0) {
    return absl::UnavailableError("the server opened no lane: " + absl::CEscape(answer.text));
  }
  WINNOW_ASSIGN_OR_RETURN(
      auto end, wire::LaneEnd::Map(wire::LaneEnd::Side::kClient, socket->get(), answer.file.get()));
  if (end->region().size() < 2 * kSmallPartBytes)
    return absl::DataLossError("the lane is too small");
  return std::make_unique<LaneSession>(*std::move(socket), std::move(end));
}

}  // namespace winnow::client

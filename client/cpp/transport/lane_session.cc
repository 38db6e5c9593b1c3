#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "transport/channel.h"
#include "transport/grpc_call.h"
#include "winnow/lane_end.h"
#include "winnow/status_macros.h"
#include "winnow/v1/lane.grpc.pb.h"

namespace winnow::client {
namespace {

class LaneSession final : public Session {
 public:
  LaneSession(Endpoint endpoint, wire::Descriptor socket, std::unique_ptr<wire::LaneEnd> end)
      : endpoint_(std::move(endpoint)), socket_(std::move(socket)), end_(std::move(end)) {}
  // A child of this process may have the socket open too.
  ~LaneSession() override { shutdown(socket_.get(), SHUT_RDWR); }

  absl::Status Send(const v1::SessionRequest& request, size_t /*used*/,
                    const Patience& patience) override {
    absl::Status status = end_->Send(request, Pinging(patience));
    // A server that refuses a message says why before it closes the lane.
    if (v1::SessionResponse reason;
        absl::IsUnavailable(status) && end_->readable() && Receive(reason, patience).ok()) {
      return wire::FromError(reason.error());
    }
    return status;
  }
  absl::Status Receive(v1::SessionResponse& response, const Patience& patience) override {
    return end_->Receive(response, std::numeric_limits<int>::max(), Pinging(patience));
  }
  bool Readable() override { return end_->readable() || end_->abandoned(); }

  std::span<std::byte> region() override { return end_->region(); }
  std::shared_ptr<std::byte> ShareRegion() override { return {end_, end_->region().data()}; }
  // Two must fit.
  int64_t part_bytes() const override {
    return std::min<int64_t>(std::bit_floor(end_->region().size()) / 2, 4 * kSmallPartBytes);
  }
  // Once the server has taken the last part, it is done with the one before.
  absl::StatusOr<size_t> PlacePart(const Patience& patience) override {
    WINNOW_RETURN_IF_ERROR(end_->Drain(Pinging(patience)));
    return part_offset_ = part_bytes() - part_offset_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // A frozen server closes no socket. So a wait that has heard nothing for long asks it over gRPC.
  Patience Pinging(const Patience& patience) {
    heard_ = Clock::now();
    return [this, &patience]() -> absl::Status {
      WINNOW_RETURN_IF_ERROR(patience());
      if (Clock::now() - heard_ < kSilenceBeforePing * endpoint_.keepalive) return absl::OkStatus();
      absl::Status given_up;
      const auto answer = Renew(endpoint_, {}, [&] {
        const bool silent = Clock::now() - heard_ > endpoint_.keepalive;
        return given_up = silent ? absl::UnavailableError("it does not answer") : patience();
      });
      heard_ = Clock::now();
      // A refusal is a sign of life too.
      return absl::IsUnavailable(answer.status()) ? answer.status() : given_up;
    };
  }

  const Endpoint endpoint_;
  wire::Descriptor socket_;
  std::shared_ptr<wire::LaneEnd> end_;
  size_t part_offset_ = 0;
  Clock::time_point heard_;
};

}  // namespace

OpenedSession OpenLaneSession(const Endpoint& endpoint, const Patience& patience) {
  WINNOW_ASSIGN_OR_RETURN(const v1::OpenLaneResponse ticket,
                          GrpcCall(endpoint).Unary(&v1::LaneService::Stub::AsyncOpenLane,
                                                   v1::OpenLaneRequest(), patience));
  if (ticket.ticket().size() != lane::kTicketBytes) {
    return absl::DataLossError("the server's ticket is malformed");
  }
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
  return std::make_unique<LaneSession>(endpoint, *std::move(socket), std::move(end));
}

}  // namespace winnow::client

#pragma once

#include <chrono>
#include <optional>

#include "bulk.h"
#include "connection.h"

namespace winnow::client {

inline constexpr std::chrono::milliseconds kRetryPause(50);

// One request on its way to the server and back, with its retries.
class Call {
 public:
  // As in Connection::Call. `request` must outlive this.
  Call(Connection& connection, v1::SessionRequest& request, Effort effort = Effort::kFull);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Sends the request. Any error is kept for Finish().
  void Start(const Bulk& bulk);
  // Whether the reply has begun to arrive, or the session has failed.
  bool Answered() { return !sent_.ok() || session_->Readable(); }
  absl::StatusOr<v1::SessionResponse> Finish();

 private:
  using Clock = std::chrono::steady_clock;

  // Whether to go on waiting.
  absl::Status CheckPatience();
  absl::Status Open();
  absl::Status Send();
  absl::Status Receive(v1::SessionResponse& response);

  Connection& connection_;
  v1::SessionRequest& request_;
  const Effort effort_;
  const std::chrono::duration<double> timeout_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point next_check_ = start_ + wire::kPatienceEvery;
  const Patience patience_ = [this] { return CheckPatience(); };

  Bulk bulk_;
  size_t used_ = 0;  // Of the session's region.
  std::optional<wire::OutgoingChunks> chunks_;
  std::unique_ptr<Session> session_;
  absl::Status sent_;
};

// A call that starts at once, so that several can be under way.
struct Errand {
  Errand(Connection& connection, v1::SessionRequest message, Effort effort = Effort::kFull)
      : request(std::move(message)), call(connection, request, effort) {
    call.Start({});
  }

  v1::SessionRequest request;
  Call call;
};

}  // namespace winnow::client

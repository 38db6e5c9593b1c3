// Where the library meets the client, so that neither needs to link the other.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "winnow/remote_call.h"

namespace winnow::paged {

// Takes one device's calls to the server, one at a time.
class PageSession {
 public:
  virtual ~PageSession() = default;

  // Memory where the server uses a parcel in place. It lasts as long as the session, and is empty
  // if there is none. Once it is closed, it must never be written again: a stalled server may still
  // get to the call that lay there.
  virtual std::span<std::byte> lane() const = 0;
  virtual bool lane_is_open() const = 0;

  // The parcel must hold the plan, unless the plan's number is among known_plans().
  virtual absl::Status Run(const RemoteCall& call, uint64_t plan_number, std::byte* parcel) = 0;
  virtual PlanNumbers known_plans() const = 0;
};

// Passes a GPU's calls to a PageSession. The library makes it, and the client keeps it.
class Relay {
 public:
  virtual ~Relay() = default;
  // As Client::Check().
  virtual absl::Status Check() = 0;
};

class RemotePages {
 public:
  using MakeRelay =
      absl::FunctionRef<absl::StatusOr<std::unique_ptr<Relay>>(std::unique_ptr<PageSession>)>;

  virtual ~RemotePages() = default;

  // For the CPU's calls. Any thread may run one, but must bring the plan.
  virtual PageSession& host_session() const = 0;
  // The one that all the client's pages on that server share.
  virtual absl::StatusOr<Relay*> RelayFor(int gpu, MakeRelay make) const = 0;
  // The server keeps the pages for as long as this lasts too.
  virtual std::shared_ptr<void> lease() const = 0;

  std::string handle;
  PageSpec spec;  // With its defaults filled in.
  int64_t count = 0;
  std::string gpu_uuid;  // The server's, or empty.
};

}  // namespace winnow::paged

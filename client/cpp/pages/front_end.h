#pragma once

#include <map>
#include <memory>
#include <vector>

#include "nodes/leases.h"
#include "parcel_session.h"

namespace winnow::client {

// What all the pages that a client has allocated on one server share. Thread-safe.
class FrontEnd {
 public:
  FrontEnd(std::shared_ptr<Connection> connection, Leases& leases);
  ~FrontEnd();

  const std::string& name() const { return name_; }
  const std::shared_ptr<Connection>& connection() const { return connection_; }

  // Renews the lease of these pages while the result lasts, and then releases them.
  std::shared_ptr<void> Lease(const std::string& handle, double seconds)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Nobody else can use them, so they need not wait for their leases to end.
  void ReleaseAll() ABSL_LOCKS_EXCLUDED(mutex_);

  // These are as in RemotePages and Client.
  paged::PageSession& host_session() { return host_session_; }
  absl::StatusOr<paged::Relay*> RelayFor(int gpu, paged::RemotePages::MakeRelay make)
      ABSL_LOCKS_EXCLUDED(opening_);
  absl::Status Check() ABSL_LOCKS_EXCLUDED(opening_);

  // Runs a call once no other is running, so that serials reach the server in their order.
  absl::Status InTurn(absl::FunctionRef<absl::Status()> call) ABSL_LOCKS_EXCLUDED(mutex_);
  // Names the pages in a request, and gives it the next serial. Only in turn.
  void Address(const paged::RemoteCall& call, auto& request) {
    request.set_front_end(name_);
    request.set_pages(call.handle.data());
    request.set_serial(++serial_);
  }

 private:
  struct PagesLease;

  const std::shared_ptr<Connection> connection_;
  Leases& leases_;
  const std::string name_;
  uint64_t serial_ = 0;
  ParcelSession host_session_{*this, 0, nullptr};

  absl::Mutex mutex_;
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;
  std::vector<std::weak_ptr<PagesLease>> leased_ ABSL_GUARDED_BY(mutex_);

  // Opening a GPU may wait for another one's calls, so those never take this.
  absl::Mutex opening_;
  std::map<int, std::unique_ptr<paged::Relay>> relays_ ABSL_GUARDED_BY(opening_);
};

}  // namespace winnow::client

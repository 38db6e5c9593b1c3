#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "flight.h"

namespace winnow::client {

struct Core;

// A sequence on one server.
struct Location {
  std::shared_ptr<Core> core;
  std::shared_ptr<Tracked> tracked;
};

// What a client must know of a sequence to make its writes safe to retry.
class Tracked {
 public:
  explicit Tracked(const v1::Sequence& state);

  const std::string& handle() const { return handle_; }

  // Takes in the server's word, unless a later write has been confirmed since it spoke.
  void Update(const v1::Sequence& state);
  // Where the last confirmed write ended. A write whose fate is unknown does not move this, so if
  // it did land, the next one is refused rather than appended after it. 0 if there is no such
  // layer.
  int64_t Position(int64_t layer) const;
  uint64_t NextSerial();
  void NoteWritten(const v1::Item& item);

  // The latest asynchronous call on a layer, which later calls wait for. It may be null.
  std::shared_ptr<Flight> flight(int64_t layer) const;
  void SetFlight(int64_t layer, std::shared_ptr<Flight> flight);
  // Waits for those of all layers.
  void AwaitFlights() const;
  void ForgetFlights();

  // Calls enter and leave, and a move has the sequence to itself. Enter() and BeginMove() fail if
  // it is moving or has moved.
  bool Enter();
  void Leave();
  bool BeginMove();
  void EndMove(Location destination);
  // Where it went, if anywhere. The second first waits for a move to end.
  Location destination() const;
  Location AwaitMove() const;

 private:
  const std::string handle_;
  mutable absl::Mutex mutex_;
  std::vector<int64_t> lengths_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, std::shared_ptr<Flight>> flights_ ABSL_GUARDED_BY(mutex_);
  uint64_t issued_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t confirmed_ ABSL_GUARDED_BY(mutex_) = 0;
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  bool moving_ ABSL_GUARDED_BY(mutex_) = false;
  Location destination_ ABSL_GUARDED_BY(mutex_);
};

// A client's handles, and the thread that renews the leases of those still referred to.
class Tracker {
 public:
  explicit Tracker(Connection& connection);
  ~Tracker();

  // The same object for the same handle.
  std::shared_ptr<Tracked> Track(const v1::Sequence& state) ABSL_LOCKS_EXCLUDED(mutex_);
  // Renews the handle's lease for as long as the holder lives. Returns an earlier holder, if one
  // still does.
  std::shared_ptr<void> Hold(const std::string& handle, std::shared_ptr<void> holder,
                             absl::Duration lease) ABSL_LOCKS_EXCLUDED(mutex_);
  // Has the handle released soon, without waiting for that.
  void Drop(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  void ReleaseDropped() ABSL_LOCKS_EXCLUDED(mutex_, releasing_);
  void Forget(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Entry {
    std::weak_ptr<void> holder;
    absl::Duration lease;
  };

  void KeepRenewing() ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits until there is something to do, and lists what to renew. Returns false once stopped.
  bool AwaitRenewal(v1::RenewSequencesRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);

  Connection& connection_;
  absl::Mutex releasing_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> dropped_ ABSL_GUARDED_BY(mutex_);
  absl::Time due_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

// A client of one node.
struct Core {
  Core(std::string address, ClientOptions options, const Credentials& credentials)
      : connection(std::move(address), std::move(options), credentials),
        flights(connection.options().max_in_flight),
        tracker(connection) {}

  Connection connection;
  Flights flights;
  Tracker tracker;
};

}  // namespace winnow::client

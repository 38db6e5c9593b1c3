#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "nodes/server.h"

namespace winnow::client {

// What a client knows of a sequence on one server: enough to make its writes safe to retry, to keep
// its calls in order, and to follow it when it moves. Thread-safe.
class RemoteSequence {
 public:
  using Pointer = std::shared_ptr<RemoteSequence>;

  // The same object for the same handle. Its lease is renewed for as long as it lives.
  static Pointer Track(const std::shared_ptr<Server>& server, const v1::Sequence& state);
  // The one that it has become through its moves.
  static Pointer Latest(Pointer sequence);

  const std::shared_ptr<Server>& server() const { return server_; }
  const std::string& handle() const { return handle_; }

  // Takes in the server's word, unless a later write has been confirmed since it spoke.
  void Update(const v1::Sequence& state);
  // Where the last confirmed write ended. A write whose fate is unknown does not move this, so if
  // it did land, the next one is refused rather than appended after it. 0 if there is no such
  // layer.
  int64_t Position(int64_t layer) const;
  uint64_t NextSerial();
  void NoteWritten(const v1::Item& item);

  // It remembers each layer's latest submitted call, which later calls wait for. They must not go
  // ahead if that is a write which has failed, and nobody has heard of it. Where `layer` is
  // optional, none means all.
  void NoteSubmitted(int64_t layer, std::shared_ptr<Call> call, bool writes);
  absl::Status AwaitSubmitted(std::optional<int64_t> layer = {}) const;
  absl::Status FindFailedWrite(std::optional<int64_t> layer = {}) const;
  void ForgetSubmitted(std::optional<int64_t> layer = {});

  // Calls enter and leave, and a move has the sequence to itself. Enter() is false if it is moving
  // or has moved.
  bool Enter();
  void Leave();
  absl::Status AwaitMove() const;
  // Returns the latest of the sequence, once it is the caller's to move.
  static absl::StatusOr<Pointer> BeginMove(Pointer sequence);
  // With null, it stays.
  void EndMove(Pointer destination);

  // Has it released, and waits a moment for that. This is for cleaning up after an error or an
  // interruption, so nothing can make it fail or wait longer.
  void Discard() const;

 private:
  struct Submitted {
    std::shared_ptr<Call> call;
    bool writes;
  };

  RemoteSequence(std::shared_ptr<Server> server, std::string handle)
      : server_(std::move(server)), handle_(std::move(handle)) {}

  std::vector<Submitted> SubmittedTo(std::optional<int64_t> layer) const;

  const std::shared_ptr<Server> server_;
  const std::string handle_;
  mutable absl::Mutex mutex_;
  std::vector<int64_t> lengths_ ABSL_GUARDED_BY(mutex_);
  uint64_t issued_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t confirmed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int64_t, Submitted> submitted_ ABSL_GUARDED_BY(mutex_);
  int entered_ ABSL_GUARDED_BY(mutex_) = 0;
  bool moving_ ABSL_GUARDED_BY(mutex_) = false;
  Pointer destination_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client

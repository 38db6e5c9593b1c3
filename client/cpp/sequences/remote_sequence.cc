#include "sequences/remote_sequence.h"

#include <algorithm>
#include <random>

#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// A serial's low bits are random. Otherwise two clients that hold one sequence would pick the same
// next serial, and the server would take the second one's write for a repeat of the first's.
constexpr int kRandomSerialBits = 24;

}  // namespace

RemoteSequence::Pointer RemoteSequence::Track(const std::shared_ptr<Server>& server,
                                              const v1::Sequence& state) {
  const Pointer fresh(new RemoteSequence(server, state.handle()));
  auto sequence = std::static_pointer_cast<RemoteSequence>(
      server->leases.Hold(state.handle(), fresh, absl::Seconds(state.lease_seconds())));
  sequence->Update(state);
  return sequence;
}

RemoteSequence::Pointer RemoteSequence::Latest(Pointer sequence) {
  while (true) {
    absl::ReleasableMutexLock lock(&sequence->mutex_);
    Pointer next = sequence->destination_;
    lock.Release();
    if (next == nullptr) return sequence;
    sequence = std::move(next);
  }
}

void RemoteSequence::Update(const v1::Sequence& state) {
  absl::MutexLock lock(&mutex_);
  if (state.serial() < confirmed_) return;
  lengths_.assign(state.lengths().begin(), state.lengths().end());
  confirmed_ = state.serial();
  issued_ = std::max(issued_, confirmed_);
}

int64_t RemoteSequence::Position(int64_t layer) const {
  absl::MutexLock lock(&mutex_);
  return layer >= 0 && layer < std::ssize(lengths_) ? lengths_[layer] : 0;
}

uint64_t RemoteSequence::NextSerial() {
  thread_local std::mt19937 random(std::random_device{}());
  absl::MutexLock lock(&mutex_);
  issued_ = ((issued_ >> kRandomSerialBits) + 1) << kRandomSerialBits |
            random() >> (32 - kRandomSerialBits);
  return issued_;
}

void RemoteSequence::NoteWritten(const v1::Item& item) {
  if (item.tokens() == 0) return;
  absl::MutexLock lock(&mutex_);
  lengths_[item.layer()] = item.position() + item.tokens();
  confirmed_ = std::max(confirmed_, item.serial());
}

void RemoteSequence::NoteSubmitted(int64_t layer, std::shared_ptr<Call> call, bool writes) {
  absl::MutexLock lock(&mutex_);
  if (layer >= 0 && layer < std::ssize(lengths_)) submitted_[layer] = {std::move(call), writes};
}

std::vector<RemoteSequence::Submitted> RemoteSequence::SubmittedTo(
    std::optional<int64_t> layer) const {
  absl::MutexLock lock(&mutex_);
  const auto [first, last] =
      layer ? submitted_.equal_range(*layer) : std::pair(submitted_.begin(), submitted_.end());
  std::vector<Submitted> calls;
  for (auto entry = first; entry != last; ++entry) calls.push_back(entry->second);
  return calls;
}

absl::Status RemoteSequence::AwaitSubmitted(std::optional<int64_t> layer) const {
  for (const Submitted& one : SubmittedTo(layer)) WINNOW_RETURN_IF_ERROR(one.call->Wait());
  return absl::OkStatus();
}

absl::Status RemoteSequence::FindFailedWrite(std::optional<int64_t> layer) const {
  for (const auto& [call, writes] : SubmittedTo(layer)) {
    if (const absl::Status error = call->untaken_error(); writes && !error.ok()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "an earlier write to ", layer ? "that layer" : "it", " failed: ", error.message()));
    }
  }
  return absl::OkStatus();
}

void RemoteSequence::ForgetSubmitted(std::optional<int64_t> layer) {
  absl::MutexLock lock(&mutex_);
  layer ? void(submitted_.erase(*layer)) : submitted_.clear();
}

bool RemoteSequence::Enter() {
  absl::MutexLock lock(&mutex_);
  if (moving_ || destination_ != nullptr) return false;
  ++entered_;
  return true;
}

void RemoteSequence::Leave() {
  absl::MutexLock lock(&mutex_);
  --entered_;
}

absl::Status RemoteSequence::AwaitMove() const {
  absl::MutexLock lock(&mutex_);
  const auto over = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !moving_; };
  return Waiter(*server_->connection).Await(mutex_, absl::Condition(&over));
}

absl::StatusOr<RemoteSequence::Pointer> RemoteSequence::BeginMove(Pointer sequence) {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  while (true) {
    sequence = Latest(sequence);
    RemoteSequence& own = *sequence;
    WINNOW_RETURN_IF_ERROR(own.AwaitMove());
    absl::MutexLock lock(&own.mutex_);
    if (own.moving_ || own.destination_ != nullptr) continue;
    own.moving_ = true;
    const auto alone = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return own.entered_ == 0; };
    absl::Status waited =
        Waiter(*own.server_->connection).Await(own.mutex_, absl::Condition(&alone));
    if (waited.ok()) return sequence;
    own.moving_ = false;
    return waited;
  }
}

void RemoteSequence::EndMove(Pointer destination) {
  absl::MutexLock lock(&mutex_);
  // A write that gave up waiting for the move has failed like any other.
  for (const auto& [layer, one] : submitted_) {
    if (destination != nullptr) destination->NoteSubmitted(layer, one.call, one.writes);
  }
  moving_ = false;
  destination_ = std::move(destination);
}

void RemoteSequence::Discard() const {
  server_->leases.Drop(handle_);
  if (!server_->connection->lost) server_->leases.AwaitDropped(Effort::kCleanUp).IgnoreError();
}

}  // namespace winnow::client

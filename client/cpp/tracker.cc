#include "tracker.h"

#include <algorithm>
#include <random>

#include "absl/time/clock.h"

namespace winnow::client {
namespace {

// A lease survives two lost renewals.
constexpr int kRenewalsPerLease = 4;

// A serial's low bits are random. Otherwise two clients that hold one sequence would pick the same
// next serial, and the server would take the second one's write for a repeat of the first's.
constexpr int kRandomSerialBits = 24;

}  // namespace

Tracked::Tracked(const v1::Sequence& state) : handle_(state.handle()) { Update(state); }

void Tracked::Update(const v1::Sequence& state) {
  absl::MutexLock lock(&mutex_);
  if (state.serial() < confirmed_) return;
  lengths_.assign(state.lengths().begin(), state.lengths().end());
  confirmed_ = state.serial();
  issued_ = std::max(issued_, confirmed_);
}

int64_t Tracked::Position(int64_t layer) const {
  absl::MutexLock lock(&mutex_);
  return layer >= 0 && layer < std::ssize(lengths_) ? lengths_[layer] : 0;
}

uint64_t Tracked::NextSerial() {
  thread_local std::mt19937 random(std::random_device{}());
  absl::MutexLock lock(&mutex_);
  issued_ = ((issued_ >> kRandomSerialBits) + 1) << kRandomSerialBits |
            random() >> (32 - kRandomSerialBits);
  return issued_;
}

void Tracked::NoteWritten(const v1::Item& item) {
  if (item.tokens() == 0) return;
  absl::MutexLock lock(&mutex_);
  lengths_[item.layer()] = item.position() + item.tokens();
  confirmed_ = std::max(confirmed_, item.serial());
}

std::shared_ptr<Flight> Tracked::flight(int64_t layer) const {
  absl::MutexLock lock(&mutex_);
  const auto found = flights_.find(layer);
  return found == flights_.end() ? nullptr : found->second;
}

void Tracked::SetFlight(int64_t layer, std::shared_ptr<Flight> flight) {
  absl::MutexLock lock(&mutex_);
  if (layer >= 0 && layer < std::ssize(lengths_)) flights_[layer] = std::move(flight);
}

void Tracked::AwaitFlights() const {
  absl::ReleasableMutexLock lock(&mutex_);
  const auto flights = flights_;
  lock.Release();
  for (const auto& [layer, flight] : flights) flight->Land();
}

void Tracked::ForgetFlights() {
  absl::MutexLock lock(&mutex_);
  flights_.clear();
}

bool Tracked::Enter() {
  absl::MutexLock lock(&mutex_);
  if (moving_ || destination_.tracked != nullptr) return false;
  ++calls_;
  return true;
}

void Tracked::Leave() {
  absl::MutexLock lock(&mutex_);
  --calls_;
}

bool Tracked::BeginMove() {
  absl::MutexLock lock(&mutex_);
  if (moving_ || destination_.tracked != nullptr) return false;
  moving_ = true;
  mutex_.Await(absl::Condition(+[](int* calls) { return *calls == 0; }, &calls_));
  return true;
}

void Tracked::EndMove(Location destination) {
  absl::MutexLock lock(&mutex_);
  moving_ = false;
  destination_ = std::move(destination);
}

Location Tracked::destination() const {
  absl::MutexLock lock(&mutex_);
  return destination_;
}

Location Tracked::AwaitMove() const {
  absl::MutexLock lock(&mutex_);
  mutex_.Await(absl::Condition(+[](const bool* moving) { return !*moving; }, &moving_));
  return destination_;
}

Tracker::Tracker(Connection& connection)
    : connection_(connection), thread_([this] { KeepRenewing(); }) {}

Tracker::~Tracker() { Stop(); }

std::shared_ptr<Tracked> Tracker::Track(const v1::Sequence& state) {
  auto sequence = std::static_pointer_cast<Tracked>(
      Hold(state.handle(), std::make_shared<Tracked>(state), absl::Seconds(state.lease_seconds())));
  sequence->Update(state);
  return sequence;
}

std::shared_ptr<void> Tracker::Hold(const std::string& handle, std::shared_ptr<void> holder,
                                    absl::Duration lease) {
  absl::MutexLock lock(&mutex_);
  Entry& entry = entries_[handle];
  if (std::shared_ptr<void> known = entry.holder.lock()) return known;
  entry = {holder, lease};
  if (const absl::Time due = absl::Now() + lease / kRenewalsPerLease; due < due_) {
    due_ = due;
    changed_.Signal();
  }
  return holder;
}

void Tracker::Drop(const std::string& handle) {
  absl::MutexLock lock(&mutex_);
  entries_.erase(handle);
  if (!stopped_) dropped_.push_back(handle);
  changed_.Signal();
}

void Tracker::ReleaseDropped() {
  // Whoever finds nothing left has waited for those that another thread is releasing.
  absl::MutexLock one_at_a_time(&releasing_);
  v1::SessionRequest call;
  {
    absl::MutexLock lock(&mutex_);
    if (dropped_.empty()) return;
    call.mutable_release_sequences()->mutable_sequences()->Add(dropped_.begin(), dropped_.end());
    dropped_.clear();
  }
  connection_.Call(call, Effort::kBackground).IgnoreError();  // Then their leases will end.
}

void Tracker::Forget(const std::string& handle) {
  absl::MutexLock lock(&mutex_);
  entries_.erase(handle);
}

void Tracker::Stop() {
  connection_.Close();
  absl::MutexLock lock(&mutex_);
  stopped_ = true;
  changed_.Signal();
}

bool Tracker::AwaitRenewal(v1::RenewSequencesRequest& request) {
  absl::MutexLock lock(&mutex_);
  request.clear_sequences();
  while (!stopped_ && absl::Now() < due_) {
    if (!dropped_.empty()) return true;
    changed_.WaitWithDeadline(&mutex_, due_);
  }
  std::erase_if(entries_, [](const auto& entry) { return entry.second.holder.expired(); });
  absl::Duration shortest = absl::InfiniteDuration();
  for (const auto& [handle, entry] : entries_) {
    request.add_sequences(handle);
    shortest = std::min(shortest, entry.lease);
  }
  due_ = absl::Now() + shortest / kRenewalsPerLease;
  return !stopped_;
}

void Tracker::KeepRenewing() {
  v1::SessionRequest call;
  v1::RenewSequencesRequest& request = *call.mutable_renew_sequences();
  while (AwaitRenewal(request)) {
    ReleaseDropped();
    if (request.sequences().empty()) continue;
    // After a failure, the next renewal is the retry.
    const auto reply = connection_.Call(call, Effort::kBackground);
    if (!reply.ok()) continue;
    for (const int lost : reply->renew_sequences().lost()) Forget(request.sequences(lost));
  }
}

}  // namespace winnow::client

#include "flight.h"

#include "absl/strings/str_cat.h"
#include "tracker.h"

namespace winnow::client {

void Flight::Start() {
  call_->Start(bulk);
  // A retry would need the caller's tensors again.
  if (bulk.in_parts()) Land();
}

void Flight::Refuse(absl::Status error) {
  outcome_ = std::move(error);
  call_.reset();
  landed_ = true;
}

bool Flight::Answered() {
  if (landed_ || !mutex_.TryLock()) return landed_;
  const bool answered = landed_ || call_->Answered();
  mutex_.Unlock();
  return answered;
}

void Flight::Land() {
  absl::MutexLock lock(&mutex_);
  if (landed_) return;
  outcome_ = call_->Finish();
  const auto& items = request.has_step() ? request.step().items() : request.append().items();
  for (int i = 0; outcome_.ok() && i < items.size(); ++i) {
    if (const auto sequence = written[i].lock()) sequence->NoteWritten(items[i]);
  }
  call_.reset();
  request.Clear();
  landed_ = true;
}

absl::Status Flight::Precede(bool noticed) {
  Land();
  absl::MutexLock lock(&mutex_);
  if (outcome_.ok() || written.empty() || noticed_) return absl::OkStatus();
  noticed_ = noticed;
  return absl::FailedPreconditionError(
      absl::StrCat("an earlier write to that layer failed: ", outcome_.status().message()));
}

absl::StatusOr<v1::SessionResponse> Flight::Take() {
  Land();
  absl::MutexLock lock(&mutex_);
  noticed_ = true;
  if (!outcome_.ok()) return outcome_.status();
  return std::exchange(outcome_, absl::FailedPreconditionError("the result was already taken"));
}

void Flights::MakeRoom() {
  absl::ReleasableMutexLock lock(&mutex_);
  std::erase_if(flights_, [](const auto& flight) { return flight->landed(); });
  if (std::ssize(flights_) < most_) return;
  const std::shared_ptr<Flight> oldest = flights_.front();
  lock.Release();
  oldest->Land();
}

void Flights::Add(std::shared_ptr<Flight> flight) {
  absl::MutexLock lock(&mutex_);
  flights_.push_back(std::move(flight));
}

}  // namespace winnow::client

#include "sequences/batch.h"

#include <deque>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// A node has counted the items of its own share.
absl::Status Renumber(const Share& share, const absl::Status& error) {
  absl::string_view text = error.message();
  std::string item;
  if (const std::vector<int> faults = ItemsAtFault(error);
      !faults.empty() && absl::ConsumePrefix(&text, absl::StrCat("item ", faults[0]))) {
    item = absl::StrCat("item ", share.items[faults[0]]);
  }
  absl::Status renumbered(error.code(), absl::StrCat(item, text));
  error.ForEachPayload(
      [&](auto name, const auto& payload) { renumbered.SetPayload(name, payload); });
  return renumbered;
}

}  // namespace

absl::Status Combine(std::span<const Share> shares, std::span<const absl::Status> outcomes) {
  auto worst = std::ranges::find_if(outcomes, IsNodeLost);
  if (worst == outcomes.end()) worst = std::ranges::find_if_not(outcomes, &absl::Status::ok);
  if (worst == outcomes.end()) return absl::OkStatus();

  std::vector<int> faults;
  std::vector<int> landed;
  for (size_t i = 0; i < shares.size(); ++i) {
    const std::vector<int>& items = shares[i].items;
    if (outcomes[i].ok()) landed.insert(landed.end(), items.begin(), items.end());
    if (IsNodeLost(outcomes[i])) faults.insert(faults.end(), items.begin(), items.end());
    if (outcomes[i].code() != worst->code()) continue;
    for (const int own : ItemsAtFault(outcomes[i])) faults.push_back(items[own]);
  }
  std::ranges::sort(faults);
  std::ranges::sort(landed);
  const absl::Status error =
      WithItemsAtFault(Renumber(shares[worst - outcomes.begin()], *worst), faults);
  return landed.empty() ? error : WithPayload(error, kLandedPayload, landed);
}

absl::StatusOr<Batch> Batch::Enter(Fleet* fleet, std::vector<RemoteSequence::Pointer> sequences) {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  for (size_t entered = 0; entered < sequences.size();) {
    RemoteSequence::Pointer& sequence = sequences[entered];
    if (sequence->Enter()) {
      ++entered;
      continue;
    }
    // Waiting while inside the others could deadlock with their moves.
    while (entered > 0) sequences[--entered]->Leave();
    WINNOW_RETURN_IF_ERROR(sequence->AwaitMove());
    sequence = RemoteSequence::Latest(sequence);
  }

  Batch batch;
  batch.sequences_ = std::move(sequences);
  std::vector<Share>& shares = batch.shares_;
  for (int i = 0; const auto& sequence : batch.sequences_) {
    const std::shared_ptr<Server>& server = sequence->server();
    auto share = std::ranges::find_if(shares, [&](const Share& one) {
      return one.server == server ||
             one.server->connection->address() == server->connection->address();
    });
    if (share == shares.end()) {
      share = shares.insert(share, {fleet == nullptr ? server : fleet->Prefer(server)});
    }
    share->items.push_back(i++);
  }
  if (shares.empty() && fleet != nullptr) shares.push_back({fleet->home()});
  return batch;
}

Batch::~Batch() {
  for (const auto& sequence : sequences_) sequence->Leave();
}

absl::Status Batch::AwaitSubmitted() const {
  for (const auto& sequence : sequences_) WINNOW_RETURN_IF_ERROR(sequence->AwaitSubmitted());
  return absl::OkStatus();
}

absl::Status Batch::CheckSubmittedWrites() const {
  WINNOW_RETURN_IF_ERROR(AwaitSubmitted());
  for (int i = 0; const auto& sequence : sequences_) {
    WINNOW_RETURN_IF_ERROR(WithItemsAtFault(sequence->FindFailedWrite(), {i++}));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::SessionResponse> Batch::Call(v1::SessionRequest& request) const {
  WINNOW_RETURN_IF_ERROR(AwaitSubmitted());
  absl::StatusOr<v1::SessionResponse> reply = shares_[0].server->connection->Call(request);
  if (reply.ok()) return reply;
  return Combine(shares_, {&reply.status(), 1});
}

absl::Status Batch::CallEach(
    absl::FunctionRef<void(int, v1::SessionRequest&)> add,
    const std::function<void(const Share&, const v1::SessionResponse&)>& take) const {
  if (sequences_.empty()) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(AwaitSubmitted());
  std::deque<client::Call> calls;
  for (const Share& share : shares_) {
    v1::SessionRequest request;
    for (const int item : share.items) add(item, request);
    calls.emplace_back(share.server->connection, std::move(request), Effort::kFull);
  }
  std::vector<absl::Status> outcomes;
  for (size_t i = 0; i < shares_.size(); ++i) {
    const absl::StatusOr<v1::SessionResponse> reply = calls[i].Take();
    outcomes.push_back(reply.status());
    if (reply.ok() && take) take(shares_[i], *reply);
  }
  return Combine(shares_, outcomes);
}

}  // namespace winnow::client

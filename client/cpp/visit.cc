#include "visit.h"

#include <deque>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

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

void Visit::Enter() {
  for (size_t entered = 0; entered < locations_.size();) {
    Location& location = locations_[entered];
    if (location.tracked->Enter()) {
      ++entered;
      continue;
    }
    // Waiting while inside the others could deadlock with their moves.
    while (entered > 0) locations_[--entered].tracked->Leave();
    if (Location next = location.tracked->AwaitMove(); next.tracked != nullptr) {
      location = std::move(next);
    }
  }
}

void Visit::Divide(Fleet& fleet) {
  for (int i = 0; i < std::ssize(locations_); ++i) {
    const std::shared_ptr<Core>& core = locations_[i].core;
    auto share = std::ranges::find_if(shares_, [&](const Share& one) {
      return one.core == core || one.core->connection.address() == core->connection.address();
    });
    if (share == shares_.end()) share = shares_.insert(share, {fleet.Prefer(core)});
    share->items.push_back(i);
  }
  if (shares_.empty()) shares_.push_back({fleet.home()});
}

Visit::~Visit() {
  for (const Location& location : locations_) location.tracked->Leave();
}

absl::StatusOr<v1::SessionResponse> Visit::Call(v1::SessionRequest& request) const {
  locations_[0].tracked->AwaitFlights();
  absl::StatusOr<v1::SessionResponse> reply = shares_[0].core->connection.Call(request);
  if (reply.ok()) return reply;
  return Combine(shares_, {&reply.status(), 1});
}

absl::Status Visit::CallEach(
    absl::FunctionRef<void(int, v1::SessionRequest&)> add,
    const std::function<void(const Share&, const v1::SessionResponse&)>& take) const {
  if (locations_.empty()) return absl::OkStatus();
  for (const Location& location : locations_) location.tracked->AwaitFlights();
  std::deque<Errand> errands;
  for (const Share& share : shares_) {
    v1::SessionRequest request;
    for (const int item : share.items) add(item, request);
    errands.emplace_back(share.core->connection, std::move(request));
  }
  std::vector<absl::Status> outcomes;
  for (size_t i = 0; i < shares_.size(); ++i) {
    const absl::StatusOr<v1::SessionResponse> reply = errands[i].call.Finish();
    outcomes.push_back(reply.status());
    if (reply.ok() && take) take(shares_[i], *reply);
  }
  return Combine(shares_, outcomes);
}

}  // namespace winnow::client

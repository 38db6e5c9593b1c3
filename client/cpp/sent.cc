#include "sent.h"

#include <list>
#include <thread>

#include "convert.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

absl::Status AddBulk(const TensorView& view, const std::string& field, v1::Tensor& tensor,
                     Bulk::Entry& entry) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, Describe(view, field, tensor));
  entry = {&view, &tensor, bytes, bytes == 0 || view.shape.empty() ? 0 : view.shape[0]};
  return absl::OkStatus();
}

// Writes one node's request.
struct Leg {
  absl::Status Prepare(Sent::Kind kind, bool async) const {
    using enum Sent::Kind;
    absl::Status order;
    for (int i = 0; const int item : share.items) {
      if (arguments.k != nullptr) flight.written.push_back(visit[item].tracked);
      if (const auto earlier = visit[item].tracked->flight(items[item].layer)) {
        order.Update(WithItemsAtFault(earlier->Precede(/*noticed=*/!async), {i}));
      }
      ++i;
    }
    WINNOW_RETURN_IF_ERROR(order);
    v1::SessionRequest& call = flight.request;
    if (kind == kAppend) return Fill(*call.mutable_append());
    if (kind == kScore) return Fill(*call.mutable_score());
    return kind == kStep ? Fill(*call.mutable_step()) : Fill(*call.mutable_attend());
  }

  absl::Status Fill(const Item& item, Tracked& tracked, v1::Item& out) const {
    out.set_sequence(tracked.handle());
    out.set_layer(item.layer);
    out.set_tokens(item.tokens);
    if (arguments.k != nullptr) {
      out.set_position(item.position.value_or(tracked.Position(item.layer)));
      out.set_serial(tracked.NextSerial());
    } else if (item.position) {
      return absl::InvalidArgumentError(
          "Item::position is for writes: queries are placed by positions");
    }
    return item.selection ? Encode(*item.selection, *out.mutable_selection()) : absl::OkStatus();
  }

  template <typename Request>
  absl::Status Fill(Request& request) const {
    constexpr bool kWrites = requires { request.k(); };
    const auto& [q, k, v, options] = arguments;
    request.set_cache(cache.name());
    for (const int item : share.items) {
      WINNOW_RETURN_IF_ERROR(Fill(items[item], *visit[item].tracked, *request.add_items()));
    }
    if constexpr (kWrites) {
      WINNOW_RETURN_IF_ERROR(AddBulk(*k, "k", *request.mutable_k(), flight.bulk.k));
      if (v != nullptr)
        WINNOW_RETURN_IF_ERROR(AddBulk(*v, "v", *request.mutable_v(), flight.bulk.v));
    }
    if constexpr (requires { request.q(); }) {
      if constexpr (!kWrites) {
        request.mutable_positions()->Assign(options->positions.begin(), options->positions.end());
      } else if (!options->positions.empty()) {
        return absl::InvalidArgumentError(
            "a step's queries stand where it writes: set Item::position, not positions");
      }
      WINNOW_RETURN_IF_ERROR(AddBulk(*q, "q", *request.mutable_q(), flight.bulk.q));
      if (!flight.request.has_score()) {
        flight.bulk.output_bytes =
            flight.bulk.q.bytes / cache.spec().head_dim * *cache.spec().value_dim;
      }
      return Encode(*options, *request.mutable_options());
    }
    return absl::OkStatus();
  }

  const Cache& cache;
  const Visit& visit;
  std::span<const Item> items;  // Of the whole batch.
  const Share& share;
  const Arguments& arguments;  // Of the share alone.
  Flight& flight;
};

}  // namespace

Sent::Sent(Fleet& fleet, const Cache& cache, Kind kind, std::span<const Item> items,
           const Arguments& arguments, bool async) {
  const Visit visit(fleet, items);
  shares_ = visit.shares();
  std::list<Slice> slices;
  if (shares_.size() > 1) {
    absl::StatusOr<RowStarts> starts = FindRows(items, arguments);
    refusal_ = starts.status();
    starts_ = std::move(starts).value_or(RowStarts());
  }
  // Nothing is sent unless all can be.
  for (const Share& share : shares_) {
    if (async) share.core->flights.MakeRoom();
    Flight& flight = *flights_.emplace_back(std::make_shared<Flight>(share.core->connection));
    const Arguments& own = starts_.empty()
                               ? arguments
                               : slices.emplace_back(arguments, starts_, share.items).arguments();
    const absl::Status status = Leg{cache, visit, items, share, own, flight}.Prepare(kind, async);
    if (!status.ok()) refusal_.Update(Combine({&share, 1}, {&status, 1}));
  }
  Start();
  for (size_t i = 0; i < shares_.size(); ++i) {
    if (!async) {
      flights_[i]->Land();
    } else if (refusal_.ok() || arguments.k != nullptr) {
      // A read that was refused must not hide the failed write before it.
      for (const int item : shares_[i].items)
        visit[item].tracked->SetFlight(items[item].layer, flights_[i]);
      shares_[i].core->flights.Add(flights_[i]);
    }
  }
}

void Sent::Start() const {
  std::vector<std::jthread> helpers;
  for (const std::shared_ptr<Flight>& flight : flights_) {
    if (!refusal_.ok()) {
      flight->Refuse(refusal_);
    } else if (flight->bulk.in_parts() && flight != flights_.back()) {
      helpers.emplace_back([&flight] { flight->Start(); });  // It takes until it has landed.
    } else {
      flight->Start();
    }
  }
}

bool Sent::Answered() const { return std::ranges::all_of(flights_, &Flight::Answered); }

absl::StatusOr<v1::SessionResponse> Sent::Take() const {
  std::vector<absl::Status> outcomes;
  std::vector<v1::SessionResponse> replies;
  for (const std::shared_ptr<Flight>& flight : flights_) {
    absl::StatusOr<v1::SessionResponse> reply = flight->Take();
    if (reply.ok() && flights_.size() == 1) return reply;
    outcomes.push_back(reply.status());
    if (reply.ok()) replies.push_back(*std::move(reply));
  }
  WINNOW_RETURN_IF_ERROR(refusal_);
  WINNOW_RETURN_IF_ERROR(Combine(shares_, outcomes));
  return Merge(replies, shares_, starts_);
}

}  // namespace winnow::client

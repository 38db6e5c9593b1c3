// Cache's calls on batches.
#include "convert.h"
#include "visit.h"
#include "winnow/client.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"

namespace winnow {

struct Cache::Arguments {
  std::span<const Item> items;
  const TensorView* q = nullptr;
  const TensorView* k = nullptr;
  const std::optional<TensorView>* v = nullptr;
  const AttentionOptions* options = nullptr;
};

namespace {

using client::Encode;
using client::Flight;

template <typename Request>
Request& BodyOf(v1::SessionRequest& call) {
  if constexpr (std::is_same_v<Request, v1::AppendRequest>) return *call.mutable_append();
  if constexpr (std::is_same_v<Request, v1::AttendRequest>) return *call.mutable_attend();
  if constexpr (std::is_same_v<Request, v1::StepRequest>) return *call.mutable_step();
  if constexpr (std::is_same_v<Request, v1::ScoreRequest>) return *call.mutable_score();
}

absl::Status AddBulk(const TensorView& view, const std::string& field, v1::Tensor& tensor,
                     client::Bulk::Entry& entry) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, client::Describe(view, field, tensor));
  entry = {&view, &tensor, bytes, bytes == 0 || view.shape.empty() ? 0 : view.shape[0]};
  return absl::OkStatus();
}

absl::StatusOr<AttentionResult> TakeResult(const client::Sent& sent) {
  WINNOW_ASSIGN_OR_RETURN(auto reply, sent.flight->Take());
  return client::Take(reply.has_step() ? *reply.mutable_step()->mutable_result()
                                       : *reply.mutable_attend()->mutable_result());
}

}  // namespace

template <typename Request>
absl::Status Cache::Prepare(const Arguments& arguments, const client::Visit& visit, bool async,
                            Flight& flight) const {
  constexpr bool kWrites = requires(Request request) { request.k(); };
  const auto& [items, q, k, v, options] = arguments;
  Request& request = BodyOf<Request>(flight.request);
  request.set_cache(name_);

  absl::Status order = visit.status();
  for (int i = 0; const Item& item : items) {
    if (kWrites) flight.written.push_back(visit[i].tracked);
    if (const auto earlier = visit[i].tracked->flight(item.layer)) {
      order.Update(WithItemsAtFault(earlier->Precede(/*noticed=*/!async), {i}));
    }
    ++i;
  }
  WINNOW_RETURN_IF_ERROR(order);

  for (int i = 0; const Item& item : items) {
    client::Tracked& tracked = *visit[i++].tracked;
    v1::Item& out = *request.add_items();
    out.set_sequence(tracked.handle());
    out.set_layer(item.layer);
    out.set_tokens(item.tokens);
    if (item.selection) WINNOW_RETURN_IF_ERROR(Encode(*item.selection, *out.mutable_selection()));
    if (kWrites) {
      out.set_position(item.position.value_or(tracked.Position(item.layer)));
      out.set_serial(tracked.NextSerial());
    } else if (item.position) {
      return absl::InvalidArgumentError(
          "Item::position is for writes: queries are placed by positions");
    }
  }
  if constexpr (kWrites) {
    WINNOW_RETURN_IF_ERROR(AddBulk(*k, "k", *request.mutable_k(), flight.bulk.k));
    if (*v) WINNOW_RETURN_IF_ERROR(AddBulk(**v, "v", *request.mutable_v(), flight.bulk.v));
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
      flight.bulk.output_bytes = flight.bulk.q.bytes / spec_.head_dim * *spec_.value_dim;
    }
    return Encode(*options, *request.mutable_options());
  }
  return absl::OkStatus();
}

template <typename Request>
client::Sent Cache::Send(const Arguments& arguments, bool async) const {
  const client::Visit visit(core_, arguments.items);
  client::Core& core = *visit.core();
  if (async) core.flights.MakeRoom();
  const auto flight = std::make_shared<Flight>(core.connection);
  const absl::Status status = Prepare<Request>(arguments, visit, async, *flight);
  status.ok() ? flight->Start() : flight->Refuse(status);
  if (!async) {
    flight->Land();
  } else if (status.ok() || !flight->written.empty()) {
    // A read that was refused must not hide the failed write before it.
    for (int i = 0; const Item& item : arguments.items) {
      visit[i++].tracked->SetFlight(item.layer, flight);
    }
    core.flights.Add(flight);
  }
  return {visit.core(), flight};
}

absl::Status Cache::Append(std::span<const Item> items, const TensorView& k,
                           const std::optional<TensorView>& v) const {
  return Send<v1::AppendRequest>({items, nullptr, &k, &v}, false).flight->Take().status();
}

AppendFuture Cache::AppendAsync(std::span<const Item> items, const TensorView& k,
                                const std::optional<TensorView>& v) const {
  return AppendFuture(Send<v1::AppendRequest>({items, nullptr, &k, &v}, true));
}

absl::StatusOr<AttentionResult> Cache::Attend(std::span<const Item> items, const TensorView& q,
                                              const AttentionOptions& options) const {
  return TakeResult(Send<v1::AttendRequest>({items, &q, nullptr, nullptr, &options}, false));
}

AttentionFuture Cache::AttendAsync(std::span<const Item> items, const TensorView& q,
                                   const AttentionOptions& options) const {
  return AttentionFuture(Send<v1::AttendRequest>({items, &q, nullptr, nullptr, &options}, true));
}

absl::StatusOr<AttentionResult> Cache::Step(std::span<const Item> items, const TensorView& q,
                                            const TensorView& k, const std::optional<TensorView>& v,
                                            const AttentionOptions& options) const {
  return TakeResult(Send<v1::StepRequest>({items, &q, &k, &v, &options}, false));
}

AttentionFuture Cache::StepAsync(std::span<const Item> items, const TensorView& q,
                                 const TensorView& k, const std::optional<TensorView>& v,
                                 const AttentionOptions& options) const {
  return AttentionFuture(Send<v1::StepRequest>({items, &q, &k, &v, &options}, true));
}

absl::StatusOr<Scores> Cache::Score(std::span<const Item> items, const TensorView& q,
                                    const AttentionOptions& options) const {
  WINNOW_ASSIGN_OR_RETURN(
      auto reply,
      Send<v1::ScoreRequest>({items, &q, nullptr, nullptr, &options}, false).flight->Take());
  return Scores{client::Take(*reply.mutable_score()->mutable_scores()),
                client::Take(*reply.mutable_score()->mutable_counts())};
}

template <typename Result>
bool Future<Result>::Ready() const {
  return sent_.flight->Answered();
}

template <typename Result>
Result Future<Result>::Get() const {
  if constexpr (std::is_same_v<Result, absl::Status>) {
    return sent_.flight->Take().status();
  } else {
    return TakeResult(sent_);
  }
}

template class Future<absl::Status>;
template class Future<absl::StatusOr<AttentionResult>>;

}  // namespace winnow

#include "convert.h"
#include "tracker.h"
#include "winnow/client.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

using client::Encode;

template <typename Request>
absl::Status AddKeys(const TensorView& k, const std::optional<TensorView>& v, Request& request) {
  WINNOW_RETURN_IF_ERROR(Encode(k, "k", *request.mutable_k()));
  return v ? Encode(*v, "v", *request.mutable_v()) : absl::OkStatus();
}

template <typename Request>
absl::Status AddQueries(const TensorView& q, const AttentionOptions& options, Request& request) {
  if constexpr (requires { request.positions(); }) {
    request.mutable_positions()->Assign(options.positions.begin(), options.positions.end());
  } else if (!options.positions.empty()) {
    return absl::InvalidArgumentError(
        "a step's queries stand where it writes: set Item::position, not positions");
  }
  WINNOW_RETURN_IF_ERROR(Encode(q, "q", *request.mutable_q()));
  return Encode(options, *request.mutable_options());
}

}  // namespace

absl::StatusOr<CacheInfo> Cache::Describe() const {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(name_);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  return client::Decode(reply.describe_cache().cache());
}

absl::StatusOr<Sequence> Cache::CreateSequence(std::optional<double> lease_seconds) const {
  WINNOW_ASSIGN_OR_RETURN(const auto sequences, CreateSequences(1, lease_seconds));
  return sequences.front();
}

absl::StatusOr<std::vector<Sequence>> Cache::CreateSequences(
    int64_t count, std::optional<double> lease_seconds) const {
  v1::SessionRequest call;
  v1::CreateSequencesRequest& request = *call.mutable_create_sequences();
  request.set_cache(name_);
  request.set_count(count);
  request.set_idempotency_key(RandomHex(client::kKeyDigits));
  if (lease_seconds) request.set_lease_seconds(*lease_seconds);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  std::vector<Sequence> sequences;
  for (const v1::Sequence& sequence : reply.create_sequences().sequences()) {
    sequences.push_back(Sequence(core_, core_->tracker.Track(sequence)));
  }
  return sequences;
}

absl::StatusOr<Sequence> Cache::AdoptSequence(const std::string& handle) const {
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(handle);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  const v1::Sequence& sequence = reply.describe_sequences().sequences(0);
  if (sequence.cache() != name_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the sequence belongs to cache \"%s\", and must belong to \"%s\"",
                        sequence.cache(), name_));
  }
  return Sequence(core_, core_->tracker.Track(sequence));
}

template <typename Request>
absl::Status Cache::AddItems(std::span<const Item> items, bool writing, Request& request) const {
  request.set_cache(name_);
  for (const Item& item : items) {
    v1::Item& out = *request.add_items();
    out.set_sequence(item.sequence.handle());
    out.set_layer(item.layer);
    out.set_tokens(item.tokens);
    if (item.selection) WINNOW_RETURN_IF_ERROR(Encode(*item.selection, *out.mutable_selection()));
    if (writing) {
      out.set_position(item.position.value_or(item.sequence.tracked_->Position(item.layer)));
      out.set_serial(item.sequence.tracked_->NextSerial());
    } else if (item.position) {
      return absl::InvalidArgumentError(
          "Item::position is for writes: queries are placed by positions");
    }
  }
  return absl::OkStatus();
}

template <typename Request>
void Cache::NoteWritten(std::span<const Item> items, const Request& request) {
  for (int i = 0; const Item& item : items) item.sequence.tracked_->NoteWritten(request.items(i++));
}

absl::Status Cache::Append(std::span<const Item> items, const TensorView& k,
                           const std::optional<TensorView>& v) const {
  v1::SessionRequest call;
  WINNOW_RETURN_IF_ERROR(AddItems(items, /*writing=*/true, *call.mutable_append()));
  WINNOW_RETURN_IF_ERROR(AddKeys(k, v, *call.mutable_append()));
  WINNOW_RETURN_IF_ERROR(core_->connection.Call(call).status());
  NoteWritten(items, call.append());
  return absl::OkStatus();
}

absl::StatusOr<AttentionResult> Cache::Attend(std::span<const Item> items, const TensorView& q,
                                              const AttentionOptions& options) const {
  v1::SessionRequest call;
  WINNOW_RETURN_IF_ERROR(AddItems(items, /*writing=*/false, *call.mutable_attend()));
  WINNOW_RETURN_IF_ERROR(AddQueries(q, options, *call.mutable_attend()));
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  return client::Take(*reply.mutable_attend()->mutable_result());
}

absl::StatusOr<AttentionResult> Cache::Step(std::span<const Item> items, const TensorView& q,
                                            const TensorView& k, const std::optional<TensorView>& v,
                                            const AttentionOptions& options) const {
  v1::SessionRequest call;
  WINNOW_RETURN_IF_ERROR(AddItems(items, /*writing=*/true, *call.mutable_step()));
  WINNOW_RETURN_IF_ERROR(AddQueries(q, options, *call.mutable_step()));
  WINNOW_RETURN_IF_ERROR(AddKeys(k, v, *call.mutable_step()));
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  NoteWritten(items, call.step());
  return client::Take(*reply.mutable_step()->mutable_result());
}

absl::StatusOr<Scores> Cache::Score(std::span<const Item> items, const TensorView& q,
                                    const AttentionOptions& options) const {
  v1::SessionRequest call;
  WINNOW_RETURN_IF_ERROR(AddItems(items, /*writing=*/false, *call.mutable_score()));
  WINNOW_RETURN_IF_ERROR(AddQueries(q, options, *call.mutable_score()));
  WINNOW_ASSIGN_OR_RETURN(auto reply, core_->connection.Call(call));
  return Scores{client::Take(*reply.mutable_score()->mutable_scores()),
                client::Take(*reply.mutable_score()->mutable_counts())};
}

}  // namespace winnow

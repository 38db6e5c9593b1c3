#include "sequences/attention_call.h"

#include <list>
#include <thread>

#include "transport/convert.h"
#include "transport/size_check.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

absl::Status AddBulk(const TensorView& view, const std::string& field, v1::Tensor& tensor,
                     Bulk::Entry& entry) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t bytes, Describe(view, field, tensor));
  entry = {&view, &tensor, bytes, bytes == 0 || view.shape.empty() ? 0 : view.shape[0]};
  return absl::OkStatus();
}

// If the caller is to hear of an earlier write's failure now, the layers take calls again.
absl::Status CheckEarlierWrites(const Batch& batch, std::span<const Item> items, bool heard) {
  absl::Status first;
  std::vector<int> faults;
  for (int i = 0; i < std::ssize(items); ++i) {
    WINNOW_RETURN_IF_ERROR(batch[i]->AwaitSubmitted(items[i].layer));
    const absl::Status failure = batch[i]->FindFailedWrite(items[i].layer);
    first.Update(failure);
    if (!failure.ok()) faults.push_back(i);
  }
  for (const int i : faults) {
    if (heard) batch[i]->ForgetSubmitted(items[i].layer);
  }
  return WithItemsAtFault(first, faults);
}

// For a share that has this part of the rows.
absl::Status CheckSizes(const Share& share, const Arguments& arguments, double part) {
  const auto& [q, k, v, options] = arguments;
  const std::pair<const char*, const TensorView*> tensors[] = {
      {"q", q},
      {"k", k},
      {"v", v},
      {"blocks", options == nullptr ? nullptr : IfSet(options->blocks)},
      {"tokens", options == nullptr ? nullptr : IfSet(options->tokens)},
      {"sink_logits", options == nullptr ? nullptr : IfSet(options->sink_logits)}};
  SizeCheck sizes(*share.server->connection);
  for (const auto& [field, view] : tensors) {
    if (view != nullptr) WINNOW_RETURN_IF_ERROR(sizes.Add(field, *view, part));
  }
  return absl::OkStatus();
}

double PartOfRows(const Share& share, const RowStarts& starts) {
  if (starts.empty() || starts.back() == 0) return 1;
  int64_t rows = 0;
  for (const int item : share.items) rows += starts[item + 1] - starts[item];
  return static_cast<double>(rows) / static_cast<double>(starts.back());
}

// Fills in the call to one node.
struct RequestWriter {
  absl::Status Write(AttentionCall::Kind kind) const {
    using enum AttentionCall::Kind;
    if (arguments.k != nullptr) NoteWritesOnSuccess();
    v1::SessionRequest& request = call.request;
    if (kind == kAppend) return Fill(*request.mutable_append());
    if (kind == kScore) return Fill(*request.mutable_score());
    return kind == kStep ? Fill(*request.mutable_step()) : Fill(*request.mutable_attend());
  }

  void NoteWritesOnSuccess() const {
    std::vector<std::weak_ptr<RemoteSequence>> written;
    written.reserve(share.items.size());
    for (const int item : share.items) written.push_back(batch[item]);
    call.on_success = [written = std::move(written)](const v1::SessionRequest& request) {
      const auto& sent = request.has_step() ? request.step().items() : request.append().items();
      for (int i = 0; i < sent.size(); ++i) {
        if (const auto sequence = written[i].lock()) sequence->NoteWritten(sent[i]);
      }
    };
  }

  absl::Status Fill(const Item& item, RemoteSequence& sequence, v1::Item& out) const {
    out.set_sequence(sequence.handle());
    out.set_layer(item.layer);
    out.set_tokens(item.tokens);
    if (arguments.k != nullptr) {
      out.set_position(item.position.value_or(sequence.Position(item.layer)));
      out.set_serial(sequence.NextSerial());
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
      WINNOW_RETURN_IF_ERROR(Fill(items[item], *batch[item], *request.add_items()));
    }
    if constexpr (kWrites) {
      WINNOW_RETURN_IF_ERROR(AddBulk(*k, "k", *request.mutable_k(), call.bulk.k));
      if (v != nullptr) WINNOW_RETURN_IF_ERROR(AddBulk(*v, "v", *request.mutable_v(), call.bulk.v));
    }
    if constexpr (requires { request.q(); }) {
      if constexpr (!kWrites) {
        request.mutable_positions()->Assign(options->positions.begin(), options->positions.end());
      } else if (!options->positions.empty()) {
        return absl::InvalidArgumentError(
            "a step's queries stand where it writes: set Item::position, not positions");
      }
      WINNOW_RETURN_IF_ERROR(AddBulk(*q, "q", *request.mutable_q(), call.bulk.q));
      if (!call.request.has_score()) {
        call.bulk.output_bytes =
            call.bulk.q.bytes / cache.spec().head_dim * *cache.spec().value_dim;
      }
      return Encode(*options, *request.mutable_options());
    }
    return absl::OkStatus();
  }

  const Cache& cache;
  const Batch& batch;
  std::span<const Item> items;  // Of the whole batch.
  const Share& share;
  const Arguments& arguments;  // Of the share alone.
  Call& call;
};

}  // namespace

AttentionCall::AttentionCall(Fleet& fleet, const Cache& cache, Kind kind,
                             std::span<const Item> items, const Arguments& arguments,
                             bool submitted) {
  const absl::Status refusal = Send(fleet, cache, kind, items, arguments, submitted);
  if (refusal.ok()) return;
  shares_.clear();
  calls_ = {std::make_shared<Call>(refusal)};
  // A read that was refused must not hide the failed write before it.
  if (!submitted || arguments.k == nullptr || !CheckNotForked().ok()) return;
  for (const Item& item : items) {
    RemoteSequence::Latest(Batch::RemoteOf(item))->NoteSubmitted(item.layer, calls_[0], true);
  }
}

absl::Status AttentionCall::Send(Fleet& fleet, const Cache& cache, Kind kind,
                                 std::span<const Item> items, const Arguments& arguments,
                                 bool submitted) {
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(fleet, items));
  shares_ = batch.shares();
  WINNOW_RETURN_IF_ERROR(CheckEarlierWrites(batch, items, /*heard=*/!submitted));
  if (shares_.size() > 1) {
    WINNOW_ASSIGN_OR_RETURN(starts_, FindRows(items, arguments));
  }
  std::list<Slice> slices;
  for (const Share& share : shares_) {
    if (submitted) WINNOW_RETURN_IF_ERROR(share.server->MakeRoomForCall());
    if (const absl::Status fits = CheckSizes(share, arguments, PartOfRows(share, starts_));
        !fits.ok()) {
      return Combine({&share, 1}, {&fits, 1});
    }
    Call& call = *calls_.emplace_back(std::make_shared<Call>(share.server->connection));
    const Arguments& own = starts_.empty()
                               ? arguments
                               : slices.emplace_back(arguments, starts_, share.items).arguments();
    WINNOW_RETURN_IF_ERROR((RequestWriter{cache, batch, items, share, own, call}.Write(kind)));
  }
  StartCalls();
  for (size_t i = 0; i < shares_.size(); ++i) {
    if (!submitted) {
      calls_[i]->Wait().IgnoreError();  // It is the call's outcome too.
      continue;
    }
    for (const int item : shares_[i].items) {
      batch[item]->NoteSubmitted(items[item].layer, calls_[i], arguments.k != nullptr);
    }
    shares_[i].server->NoteSubmitted(calls_[i]);
  }
  return absl::OkStatus();
}

void AttentionCall::StartCalls() const {
  std::vector<std::jthread> helpers;
  for (const std::shared_ptr<Call>& call : calls_) {
    if (call->bulk.in_parts() && call != calls_.back()) {
      helpers.emplace_back([&call] { call->Start(); });  // It takes until it has ended.
    } else {
      call->Start();
    }
  }
}

bool AttentionCall::Answered() const { return std::ranges::all_of(calls_, &Call::Answered); }

absl::Status AttentionCall::Wait() const {
  for (const std::shared_ptr<Call>& call : calls_) WINNOW_RETURN_IF_ERROR(call->Wait());
  return absl::OkStatus();
}

absl::StatusOr<v1::SessionResponse> AttentionCall::Take() const {
  std::vector<absl::Status> outcomes;
  std::vector<v1::SessionResponse> replies;
  for (const std::shared_ptr<Call>& call : calls_) {
    absl::StatusOr<v1::SessionResponse> reply = call->Take();
    if (shares_.empty() || (reply.ok() && calls_.size() == 1)) return reply;
    outcomes.push_back(reply.status());
    if (reply.ok()) replies.push_back(*std::move(reply));
  }
  WINNOW_RETURN_IF_ERROR(Combine(shares_, outcomes));
  return Merge(replies, shares_, starts_);
}

}  // namespace winnow::client

#include "server/engine/sequences/partial_append.h"

#include "server/engine/sequences/sequence_writer.h"

namespace winnow {
namespace {

// An append whose tokens are still arriving. Only the scheduler's leader may touch it, even to
// destroy it.
class PartialAppend {
 public:
  PartialAppend(const BatchRequest& request, const Region& region)
      : request_(request), region_(region) {}

  absl::Status Begin(State& state, Tenant& tenant) {
    WINNOW_ASSIGN_OR_RETURN(
        batch_, SequenceBatch::Resolve(state, tenant, SequenceBatch::Use::kAppend, request_));
    WINNOW_ASSIGN_OR_RETURN(writer_, SequenceWriter::Create(batch_, request_.k, request_.v));
    for (const InputTensor& tensor : {request_.k, request_.v.value_or(InputTensor())}) {
      if (tensor.offset || !tensor.data.empty()) {
        return Invalid("k and v must have no data of their own when parts follow");
      }
    }
    if (const int64_t bytes = batch_.tokens * row_bytes();
        bytes > state.options.max_request_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("k and v take %d bytes, and the limit on a request's size is %d", bytes,
                          state.options.max_request_bytes));
    }
    forks_.reserve(batch_.size());
    for (Batch::Item& item : batch_.items) {
      forks_.push_back({*item.layer, item.layer, item.length > item.layer->length(), Latest(item)});
      item.layer = &forks_.back().layer;
    }
    return writer_->TakePages();
  }

  absl::Status Accept(AppendPart part) {
    WINNOW_RETURN_IF_ERROR(CheckRange("part.tokens", part.tokens, 0, batch_.tokens - rows_.end));
    const int64_t bytes = part.tokens * row_bytes();
    WINNOW_ASSIGN_OR_RETURN(const std::byte* k, region_.Input(part.offset, bytes, "part"));
    rows_ = {rows_.end, rows_.end + part.tokens, k, k + part.tokens * writer_->k_bytes()};
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) {
    return launch.Join(batch_.cache->pool, 0) && writer_->Stage(launch, rows_, region_);
  }

  absl::Status Land(State& state, Tenant& tenant) {
    if (rows_.end < batch_.tokens) {
      return Invalid("the parts have %d tokens, and must have %d", rows_.end, batch_.tokens);
    }
    WINNOW_RETURN_IF_ERROR(UseSequences(state, tenant, request_.items).status());
    // An earlier try of this request may have landed meanwhile, with the same tokens.
    WINNOW_RETURN_IF_ERROR(CheckItems(batch_.size(), [&](int i) {
      const Batch::Item& item = batch_.items[i];
      const bool undisturbed =
          Latest(item) == forks_[i].serial || Latest(item) == item.request->serial;
      if (undisturbed || !forks_[i].grows) return absl::OkStatus();
      return Unready("layer %d was changed while the parts arrived", item.request->layer);
    }));
    writer_->Record();
    batch_.Finish(state.options.now());
    state.options.observer->OnBatch(batch_.size());
    for (Fork& fork : forks_) {
      if (fork.grows) *fork.original = std::move(fork.layer);
    }
    return absl::OkStatus();
  }

 private:
  struct Fork {
    Layer layer;
    Layer* original;
    bool grows;
    uint64_t serial;  // The original's latest, when it was forked.
  };

  static uint64_t Latest(const Batch::Item& item) {
    return item.sequence->changes[item.request->layer].serial;
  }
  int64_t row_bytes() const { return writer_->k_bytes() + writer_->v_bytes(); }

  const BatchRequest& request_;
  const Region& region_;
  SequenceBatch batch_;
  std::vector<Fork> forks_;
  std::optional<SequenceWriter> writer_;
  RowWriter::NewRows rows_;  // Those of the latest part.
};

class PartJob final : public Job {
 public:
  PartJob(PartialAppend& append, AppendPart part) : append_(append), part_(part) {}

  bool lengthy() const override { return true; }
  absl::Status Start(State& /*state*/, Tenant& /*tenant*/, const Launch& /*launch*/) override {
    return append_.Accept(part_);
  }
  bool Stage(Launch& launch) override { return append_.Stage(launch); }

 private:
  PartialAppend& append_;
  AppendPart part_;
};

absl::Status WriteParts(Scheduler& scheduler, PartialAppend& append, NextPart next_part,
                        const CallOptions& call) {
  while (true) {
    WINNOW_ASSIGN_OR_RETURN(const std::optional<AppendPart> part, next_part());
    if (!part) return absl::OkStatus();
    WINNOW_RETURN_IF_ERROR(scheduler.Continue(std::make_unique<PartJob>(append, *part), {}, call));
  }
}

}  // namespace

absl::Status AppendInParts(Scheduler& scheduler, const BatchRequest& request,
                           Scheduler::Sequences sequences, NextPart next_part,
                           const CallOptions& call) {
  std::shared_ptr<PartialAppend> append;
  const auto begin = [&](State& state, Tenant& tenant) {
    auto begun = std::make_shared<PartialAppend>(request, call.region);
    WINNOW_RETURN_IF_ERROR(begun->Begin(state, tenant));
    append = std::move(begun);
    return absl::OkStatus();
  };
  WINNOW_RETURN_IF_ERROR(scheduler.Run(std::make_unique<ImmediateJob>(begin), sequences, call));
  const absl::Status written = WriteParts(scheduler, *append, next_part, call);
  auto end = std::make_unique<ImmediateJob>(
      [&written, append = std::move(append)](State& state, Tenant& tenant) {
        return written.ok() ? append->Land(state, tenant) : written;
      });
  return scheduler.Continue(std::move(end), std::move(sequences), call);
}

}  // namespace winnow

#include "kernels/paged/arrays.h"
#include "kernels/paged/impl.h"
#include "kernels/paged/remote/calls.h"
#include "kernels/selection/traffic.h"
#include "kernels/settings.h"
#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

constexpr int kMaxSequences = 1 << 20;
// Query tokens times heads. The kernels count their work in an int.
constexpr int kMaxColumns = 1 << 30;

absl::Status CheckOptions(const PlanOptions& options, const Geometry& g) {
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the number of sequences", options.sequences, 0, kMaxSequences));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the table's width", options.most_pages, 0, kMaxTokens / g.page_tokens));
  WINNOW_RETURN_IF_ERROR(CheckMultiple("q_heads", options.q_heads, g.kv_heads, kMaxQueryHeads));
  WINNOW_RETURN_IF_ERROR(CheckRange("window", options.window.value_or(1), 1, kMaxTokens));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("max_query_tokens", options.max_query_tokens.value_or(1), 1, kMaxTokens));
  if (options.selection.prefill_mass)
    return Invalid("selection is a Prefill, which belongs in prefill");
  if (options.prefill && !options.has_prompts)
    return Invalid("prefill is given, and needs prompts");
  return CheckRange("first_head", options.first_head, 0, kMaxFirstHead);
}

}  // namespace

const int64_t Plan::kFixedBytes = PlanMemory::kFixedBytes;
const int64_t Plan::kSequenceBytes = PlanMemory::kSequenceBytes;

Plan::Plan(const Impl& impl) : impl_(std::make_shared<Impl>(impl)) {}

int64_t Plan::Bytes(const PlanOptions& options) {
  return kFixedBytes + options.sequences * (kSequenceBytes + 4 * options.most_pages);
}

absl::StatusOr<Plan> Plan::Create(const Pages& pages, const PlanOptions& options,
                                  const Array& memory) {
  Pages::Impl own = pages.impl();
  if (own.remote != nullptr) own.device = memory.device;
  const Geometry& g = own.pool.geometry;
  WINNOW_RETURN_IF_ERROR(CheckOptions(options, g));
  WINNOW_ASSIGN_OR_RETURN(const Selector selector, MakeSelector(options.selection, g));
  WINNOW_ASSIGN_OR_RETURN(const Selector for_prompts,
                          MakeSelector(options.prefill ? *options.prefill : kDense, g));
  WINNOW_ASSIGN_OR_RETURN(Address base, MemoryOf(memory, "memory", own.device, Bytes(options)));
  const auto q_heads = static_cast<int>(options.q_heads);
  const auto most_tokens = static_cast<int>(options.max_query_tokens.value_or(kMaxTokens));
  return Plan(Impl{
      .pages = own,
      .batch = {.sequences = static_cast<int>(options.sequences),
                .most_pages = static_cast<int>(options.most_pages),
                .page_count = own.count,
                .most_rows = kMaxColumns / q_heads,
                .most_tokens = most_tokens,
                .window = static_cast<int>(options.window.value_or(0)),
                .selector = selector,
                .for_prompts = for_prompts,
                .planner = {g, own.kernels->ChooseTiling(g, q_heads / g.kv_heads, most_tokens)},
                .plan = PlanMemory(base, options.sequences)},
      .options = options,
      .memory = base});
}

absl::Status Plan::Fill(const Batch& batch, void* stream) const {
  EngineBatch filled = impl_->batch;
  const int device = impl_->pages.device;
  const int64_t count = filled.sequences;
  constexpr DType kInt = DType::kInt32;
  WINNOW_ASSIGN_OR_RETURN(
      const Array::Sizes strides,
      RowStrides(batch.table,
                 {"table", device, kInt, {count, filled.most_pages}, "[sequences, most pages]"},
                 sizeof(int)));
  WINNOW_RETURN_IF_ERROR(
      CheckRowMajor(batch.lengths, {"lengths", device, kInt, {count}, "[sequences]"}));
  WINNOW_RETURN_IF_ERROR(CheckRowMajor(
      batch.query_starts, {"query_starts", device, kInt, {count + 1}, "[sequences + 1]"}));
  if (batch.prompts.has_value() != impl_->options.has_prompts) {
    return Invalid("prompts must be given if the plan has_prompts, and only then");
  }
  if (batch.prompts) {
    WINNOW_RETURN_IF_ERROR(
        CheckRowMajor(*batch.prompts, {"prompts", device, DType::kUInt8, {count}, "[sequences]"}));
    filled.prompts = static_cast<const uint8_t*>(batch.prompts->data);
  }
  filled.table = static_cast<const int*>(batch.table.data);
  filled.table_stride = strides[0] / int{sizeof(int)};
  filled.lengths = static_cast<const int*>(batch.lengths.data);
  filled.query_starts = static_cast<const int*>(batch.query_starts.data);
  if (impl_->pages.remote != nullptr) return remote::Fill(*impl_, filled, stream);
  return impl_->pages.kernels->Plan(filled, stream);
}

int64_t Plan::ListWidth(Listing listing) const {
  const bool reported = listing != Listing::kNone;
  const int tokens = reported ? impl_->most_read() : impl_->most_selected();
  const bool by_token = reported ? listing == Listing::kTokens : impl_->batch.selector.samples;
  return by_token ? tokens : impl_->BlocksFor(tokens);
}

Plan::Traffic Plan::TrafficAt(int64_t length) const {
  const EngineBatch& batch = impl_->batch;
  const Geometry& g = batch.planner.geometry;
  const auto last = static_cast<int>(std::clamp<int64_t>(length, 0, kMaxTokens) - 1);
  const Range view = Descriptor{.position = last, .window = batch.window}.View(0);
  const Pick pick = batch.selector.PickFor(g, view);
  return {BytesRead(g, pick), KvBytes(g, view.size()),
          batch.selector.samples ? 0 : int64_t{g.kv_heads} * pick.count, g.block_bytes()};
}

int64_t Plan::WorkspaceBytes(int64_t tokens, Listing listing) const {
  if (impl_->pages.remote != nullptr) return 0;
  const auto rows = static_cast<int>(std::clamp<int64_t>(tokens, 0, impl_->batch.most_rows));
  return WorkspaceLayout(*this, impl_->BoundsFor(rows), listing).end;
}

}  // namespace winnow::paged

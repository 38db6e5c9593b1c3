#include "server/engine/attention/audits.h"

#include "server/engine/attention/query_plan.h"

namespace winnow {
namespace {

std::string RowOf(const std::byte* data, int64_t row_bytes, int64_t row) {
  return {reinterpret_cast<const char*>(data) + row * row_bytes, static_cast<size_t>(row_bytes)};
}

std::optional<Tensor> CopyOf(const std::optional<InputTensor>& tensor) {
  if (!tensor) return std::nullopt;
  return Tensor{DTypeOf(*tensor), ShapeOf(*tensor), std::string(tensor->data)};
}

}  // namespace

BatchRequest Audit::Request(const Selection& selection) const {
  BatchRequest request = {.cache = cache,
                          .items = {{.sequence = sequence, .layer = layer, .tokens = 1}},
                          .q = AsInput(q),
                          .options = {.selection = selection,
                                      .scale = scale,
                                      .soft_cap = soft_cap,
                                      .return_mass = !selection.dense},
                          .positions = {&position, 1}};
  if (sink_logits) request.options.sink_logits = AsInput(*sink_logits);
  return request;
}

void Audits::Sample(const Identity& identity, const QueryPlan& plan, const std::byte* output,
                    const std::byte* lse) {
  if (options_.audit_rate == 0 || plan.named) return;
  const Geometry& g = plan.batch->geometry();
  for (int i = 0; i < plan.batch->size(); ++i) {
    const Batch::Item& item = plan.batch->items[i];
    // Allocated pages may be written over before their audit.
    if (item.sequence == nullptr || item.tokens == 0 || !chosen_(random_)) continue;
    const Range view = plan.View(item, item.tokens - 1);
    if (plan.selectors[i].PickFor(g, view).exact()) continue;

    const int64_t row = item.first_row + item.tokens - 1;
    Selection sampled = plan.SelectionOf(item);
    sampled.method = Selection::Method::kSample;
    absl::MutexLock lock(&mutex_);
    if (waiting_.size() == kMostWaiting) {
      // The oldest is the least likely to find its sequence unchanged.
      waiting_.pop_front();
      options_.observer->OnAuditDropped();
    }
    waiting_.push_back(
        {.identity = identity,
         .cache = item.sequence->cache->name,
         .sequence = item.sequence->handle,
         .truncation_serial = item.sequence->truncation_serial,
         .layer = item.request->layer,
         .position = view.end - 1,
         .q = {g.dtype, {1, plan.q_heads, g.head_dim}, RowOf(plan.q, plan.q_bytes(), row)},
         .scale = plan.logits.scale,
         .soft_cap = plan.options->soft_cap,
         .sink_logits = CopyOf(plan.options->sink_logits),
         .sampled = plan.selectors[i].samples ? std::optional(sampled) : std::nullopt,
         .output = RowOf(output, plan.output_bytes(), row),
         .lse = RowOf(lse, plan.q_heads * int64_t{sizeof(float)}, row)});
  }
}

std::optional<Audit> Audits::Take() {
  absl::MutexLock lock(&mutex_, absl::Condition(this, &Audits::Ready));
  if (closed_) return std::nullopt;
  Audit audit = std::move(waiting_.front());
  waiting_.pop_front();
  return audit;
}

void Audits::Close() {
  absl::MutexLock lock(&mutex_);
  closed_ = true;
}

}  // namespace winnow

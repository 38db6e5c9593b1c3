#include "server/engine/audits.h"

#include "server/engine/query_plan.h"

namespace winnow {
namespace {

std::string RowOf(const std::byte* data, int64_t row_bytes, int64_t row) {
  return {reinterpret_cast<const char*>(data) + row * row_bytes, static_cast<size_t>(row_bytes)};
}

v1::AttendRequest DenseTwin(const QueryPlan& plan, const Batch::Item& item, int64_t row,
                            Range view) {
  v1::AttendRequest request;
  request.set_cache(plan.batch->cache->name);
  v1::Item& only = *request.add_items();
  only.set_sequence(item.request->sequence());
  only.set_layer(item.request->layer());
  only.set_tokens(1);
  request.add_positions(view.end - 1);

  v1::Tensor& q = *request.mutable_q();
  const Geometry& g = plan.batch->geometry();
  Describe(q, "q", g.dtype, {1, plan.q_heads, g.head_dim}).IgnoreError();
  q.set_data(RowOf(plan.q, plan.q_bytes(), row));

  v1::AttentionOptions& options = *request.mutable_options();
  options.mutable_selection()->set_dense(true);
  options.set_scale(plan.scale);
  if (plan.options->has_soft_cap()) options.set_soft_cap(plan.options->soft_cap());
  if (plan.options->has_sink_logits()) *options.mutable_sink_logits() = plan.options->sink_logits();
  return request;
}

}  // namespace

void Audits::Sample(const Identity& identity, const QueryPlan& plan, const std::byte* output,
                    const std::byte* lse) {
  if (options_.audit_rate == 0 || plan.named) return;
  for (int i = 0; i < plan.batch->size(); ++i) {
    const Batch::Item& item = plan.batch->items[i];
    if (item.tokens == 0 || !chosen_(random_)) continue;
    const Range view = plan.View(item, item.tokens - 1);
    if (plan.selectors[i].PickFor(view).exact()) continue;

    const int64_t row = item.first_row + item.tokens - 1;
    absl::MutexLock lock(&mutex_);
    if (waiting_.size() == kMostWaiting) {
      // The oldest is the least likely to find its sequence unchanged.
      waiting_.pop_front();
      options_.observer->OnAuditDropped();
    }
    waiting_.push_back({.identity = identity,
                        .dense = DenseTwin(plan, item, row, view),
                        .truncation_serial = item.sequence->truncation_serial,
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

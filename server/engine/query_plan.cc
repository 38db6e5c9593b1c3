#include "server/engine/query_plan.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace winnow {
namespace {

absl::Status CheckQ(const Batch& batch, const v1::Tensor& q) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckDType(q, "q", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(q, "q", {batch.tokens, kAny, g.head_dim}, "[tokens, q_heads, head_dim]"));
  const int64_t heads = q.shape(1);
  if (heads > 0 && heads <= kMaxQueryHeads && heads % g.kv_heads == 0) return absl::OkStatus();
  return Invalid("q has %d heads, and must have a multiple of the %d kv_heads, up to %d", heads,
                 g.kv_heads, kMaxQueryHeads);
}

absl::Status CheckOptions(const Geometry& g, const v1::AttentionOptions& options, int64_t q_heads) {
  if (options.has_scale()) {
    WINNOW_RETURN_IF_ERROR(CheckPositive("scale", options.scale()));
  } else if (g.value_in_key) {
    return Invalid("scale is missing, and is required with value_in_key");
  }
  if (options.has_soft_cap()) WINNOW_RETURN_IF_ERROR(CheckPositive("soft_cap", options.soft_cap()));
  if (options.return_mass()) {
    if (!g.sketched()) return Invalid("return_mass needs the sketch representation");
    if (options.named_case() != v1::AttentionOptions::NAMED_NOT_SET) {
      return Invalid("return_mass needs a selection, not named blocks or tokens");
    }
  }
  if (!options.has_sink_logits()) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(CheckTensor(options.sink_logits(), "sink_logits", DType::kFloat32));
  return CheckShape(options.sink_logits(), "sink_logits", {q_heads}, "[q_heads]");
}

absl::Status CheckViews(const QueryPlan& plan, const Batch::Item& item) {
  for (int token = 0; token < item.tokens; ++token) {
    if (!plan.positions->empty()) {
      const auto row = static_cast<int>(item.first_row + token);
      if (const int64_t position = (*plan.positions)[row];
          position < 0 || position >= item.length) {
        return CheckRange(absl::StrCat("positions[", row, "]"), position, 0, item.length - 1);
      }
    }
    if (const Range view = plan.View(item, token); view.begin < item.layer->first_stored()) {
      return Unready("a query stands at position %d, and the window has freed the tokens before %d",
                     view.end - 1, item.layer->first_stored());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<QueryPlan> QueryPlan::Create(const Batch& batch, const v1::Tensor& q,
                                            const v1::AttentionOptions& options,
                                            const Positions& positions, const Region& region) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckQ(batch, q));
  WINNOW_RETURN_IF_ERROR(CheckOptions(g, options, q.shape(1)));
  if (!positions.empty()) {
    if (options.non_causal())
      return Invalid("positions have no meaning unless attention is causal");
    if (positions.size() != batch.tokens) {
      return Invalid("positions has %d entries, and must have one for each of the %d tokens",
                     positions.size(), batch.tokens);
    }
  }

  QueryPlan plan = {.batch = &batch,
                    .options = &options,
                    .positions = &positions,
                    .q_heads = static_cast<int>(q.shape(1)),
                    .scale = static_cast<float>(options.has_scale() ? options.scale()
                                                                    : 1 / std::sqrt(g.head_dim))};
  WINNOW_ASSIGN_OR_RETURN(plan.q, Locate(q, "q", region));
  if (options.named_case() != v1::AttentionOptions::NAMED_NOT_SET) {
    WINNOW_ASSIGN_OR_RETURN(plan.named, NamedReads::Create(batch, options));
  }
  WINNOW_ASSIGN_OR_RETURN(const Selector common, Selector::Create(options.selection(), g));
  plan.selectors.assign(batch.size(), common);
  WINNOW_RETURN_IF_ERROR(CheckItems(batch.size(), [&](int i) -> absl::Status {
    if (const v1::Item& item = *batch.items[i].request; item.has_selection()) {
      WINNOW_ASSIGN_OR_RETURN(plan.selectors[i], Selector::Create(item.selection(), g));
    }
    return CheckViews(plan, batch.items[i]);
  }));
  return plan;
}

Range QueryPlan::View(const Batch::Item& item, int token) const {
  int64_t context = item.length;
  if (!positions->empty()) {
    context = (*positions)[static_cast<int>(item.first_row + token)] + 1;
  } else if (!options->non_causal()) {
    context = std::max(0, item.length - item.tokens + token + 1);
  }
  return batch->layout().View(static_cast<int>(context));
}

}  // namespace winnow

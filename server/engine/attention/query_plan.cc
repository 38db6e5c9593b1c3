#include "server/engine/attention/query_plan.h"

#include "absl/strings/str_cat.h"
#include "kernels/settings.h"

namespace winnow {
namespace {

absl::Status CheckQ(const Batch& batch, const InputTensor& q) {
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckDType(q, "q", g.dtype));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(q, "q", {batch.tokens, kAny, g.head_dim}, "[tokens, q_heads, head_dim]"));
  const int64_t heads = q.shape[1];
  if (heads > 0 && heads <= kMaxQueryHeads && heads % g.kv_heads == 0) return absl::OkStatus();
  return Invalid("q has %d heads, and must have a multiple of the %d kv_heads, up to %d", heads,
                 g.kv_heads, kMaxQueryHeads);
}

absl::Status CheckOptions(const Geometry& g, const BatchRequest::Options& options,
                          int64_t q_heads) {
  if (options.return_blocks && options.return_tokens) {
    return Invalid("return_blocks cannot be combined with return_tokens");
  }
  if (options.return_mass) {
    if (!g.sketched()) return Invalid("return_mass needs the sketch representation");
    if (options.names_reads()) {
      return Invalid("return_mass needs a selection, not named blocks or tokens");
    }
  }
  if (!options.sink_logits) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(CheckTensor(*options.sink_logits, "sink_logits", DType::kFloat32));
  return CheckShape(*options.sink_logits, "sink_logits", {q_heads}, "[q_heads]");
}

Report ReportFor(const BatchRequest::Options& options, bool for_scores) {
  if (for_scores) return Report::kScores;
  if (options.return_tokens) return Report::kTokens;
  return options.return_blocks ? Report::kBlocks : Report::kNothing;
}

absl::Status CheckViews(const QueryPlan& plan, const Batch::Item& item) {
  if (item.layer == nullptr) return absl::OkStatus();
  for (int token = 0; token < item.tokens; ++token) {
    if (!plan.positions.empty()) {
      const int64_t row = item.first_row + token;
      if (const int64_t position = plan.positions[row]; position < 0 || position >= item.length) {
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

absl::StatusOr<QueryPlan> QueryPlan::Create(const Batch& batch, const BatchRequest& request,
                                            const Region& region, bool for_scores) {
  const InputTensor& q = request.q;
  const BatchRequest::Options& options = request.options;
  const std::span<const int64_t> positions = request.positions;
  const Geometry& g = batch.geometry();
  WINNOW_RETURN_IF_ERROR(CheckQ(batch, q));
  Operands logits;
  WINNOW_RETURN_IF_ERROR(SetLogits(options.scale, options.soft_cap, g, logits));
  WINNOW_RETURN_IF_ERROR(CheckOptions(g, options, q.shape[1]));
  if (!positions.empty()) {
    if (!options.causal) return Invalid("positions have no meaning unless attention is causal");
    if (std::ssize(positions) != batch.tokens) {
      return Invalid("positions has %d entries, and must have one for each of the %d tokens",
                     positions.size(), batch.tokens);
    }
  }

  QueryPlan plan = {.batch = &batch,
                    .options = &options,
                    .positions = positions,
                    .q_heads = static_cast<int>(q.shape[1]),
                    .logits = logits};
  WINNOW_ASSIGN_OR_RETURN(plan.q, Locate(q, "q", region));
  if (options.names_reads()) {
    WINNOW_ASSIGN_OR_RETURN(plan.named, NamedReads::Create(batch, options));
  }
  const Report report = ReportFor(options, for_scores);
  WINNOW_ASSIGN_OR_RETURN(const Selector common,
                          MakeSelector(options.selection.value_or(Selection()), g, report));
  plan.selectors.assign(batch.size(), common);
  WINNOW_RETURN_IF_ERROR(CheckItems(batch.size(), [&](int i) -> absl::Status {
    if (const std::optional<Selection>& own = batch.items[i].request->selection) {
      WINNOW_ASSIGN_OR_RETURN(plan.selectors[i], MakeSelector(*own, g, report));
    }
    Selector& selector = plan.selectors[i];
    if (selector.prefill_mass > 0 &&
        (!options.causal || !positions.empty() || options.return_mass || plan.named)) {
      return Invalid(
          "a Prefill needs causal attention, and none of positions, return_mass, blocks and "
          "tokens");
    }
    selector = selector.ForCall(batch.items[i].tokens, batch.layout().window);
    return CheckViews(plan, batch.items[i]);
  }));
  return plan;
}

int QueryPlan::Position(const Batch::Item& item, int token) const {
  if (!positions.empty()) return static_cast<int>(positions[item.first_row + token]);
  return options->causal ? item.length - item.tokens + token : item.length - 1;
}

}  // namespace winnow

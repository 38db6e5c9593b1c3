#include <limits>

#include "server/engine/attention/query_stager.h"
#include "server/engine/attention/row_writer.h"
#include "server/engine/pages/allocated_pages.h"

namespace winnow {
namespace {

constexpr int kPlanSlots = 256;

// The sequences of a plan that are neither padding nor out of range.
struct PageBatch final : Batch {
  const Layout& layout() const override { return with_window; }
  Descriptor Describe(const Item& item) const override {
    Descriptor descriptor = pages->Describe(slot, table_rows[&item - items.data()]);
    descriptor.window = with_window.window;
    return descriptor;
  }
  std::optional<ChannelScales> ScalesForWrite(const Item& /*item*/, int /*position*/,
                                              Launch& /*launch*/) const override {
    return pages->channel_scales();
  }
  std::optional<ChannelScales> ScalesForQuery(const Item& /*item*/,
                                              Launch& /*launch*/) const override {
    return pages->channel_scales();
  }

  std::shared_ptr<AllocatedPages> pages;
  Layout with_window;
  uint32_t slot = 0;
  std::vector<int> table_rows;  // Of the items.
};

absl::Status CheckStep(const PageStep& request) {
  WINNOW_RETURN_IF_ERROR(CheckRange("slot", request.slot, 0, kPlanSlots - 1));
  WINNOW_RETURN_IF_ERROR(CheckRange("layer", request.layer, 0, std::numeric_limits<int>::max()));
  if (request.plan_number == 0) return Invalid("plan_number is 0, and must be above 0");
  if (!request.k && (!request.q || request.v)) return Invalid("k is missing");
  const BatchRequest::Options& options = request.options;
  if (options.selection || !options.causal || options.names_reads() || options.return_mass) {
    return Invalid(
        "options may have none of selection, non_causal, blocks, tokens and return_mass");
  }
  return absl::OkStatus();
}

class StepJob final : public Job {
 public:
  StepJob(const PageStep& request, PageStepResult& result, const CallOptions& call)
      : request_(request), result_(result), call_(call) {}

  bool lengthy() const override { return costly_ || work_.has_long_runs(); }

  absl::Status Start(State& state, Tenant& tenant, const Launch& launch) override {
    WINNOW_ASSIGN_OR_RETURN(batch_.pages, AllocatedPages::Use(state, tenant, request_));
    WINNOW_RETURN_IF_ERROR(CheckStep(request_));
    WINNOW_ASSIGN_OR_RETURN(plan_, FindPlan(state));
    result_.plan_is_unknown = plan_ == nullptr;
    if (plan_ == nullptr) return absl::OkStatus();

    WINNOW_RETURN_IF_ERROR(ListItems());
    if (request_.k) {
      WINNOW_ASSIGN_OR_RETURN(writer_, RowWriter::Create(batch_, *request_.k, request_.v));
      WINNOW_ASSIGN_OR_RETURN(rows_, RowWriter::AllRows(*request_.k, request_.v, call_.region));
      for (const Batch::Item& item : batch_.items) writer_->Add(item);
    }
    if (request_.q) {
      work_.q = *request_.q;
      WINNOW_ASSIGN_OR_RETURN(QueryPlan queries,
                              QueryPlan::Create(batch_, work_, call_.region, /*for_scores=*/false));
      queries.logits.first_head = plan_->first_head();
      WINNOW_ASSIGN_OR_RETURN(
          queries_, QueryStager::Create(std::move(queries), &result_.attention, call_, launch));
      costly_ = queries_->cost() > state.options.launch_bytes();
    }
    return batch_.pages->UpdateTable(request_.slot, *plan_, table_changes_);
  }

  bool Stage(Launch& launch) override {
    if (plan_ == nullptr) return true;
    written_ = launch.Join(batch_.pages->pool(), queries_ ? queries_->plan().q_heads : 0) &&
               table_changes_.Stage(launch) &&
               (!writer_ || writer_->Stage(launch, rows_, call_.region));
    return written_ && (!queries_ || queries_->Stage(launch));
  }

  void Finish(State& state, Tenant& tenant, Seconds compute) override {
    if (plan_ == nullptr) return;
    batch_.pages->last_use = state.options.now();
    state.options.observer->OnBatch(batch_.size());
    if (!queries_) return;
    FillUnreadRows();
    queries_->CompleteReply(compute);
    queries_->Account(state, tenant);
  }

  // Writes cannot be taken back, so they are all made, and only the queries are given up.
  bool undoable() const override { return written_; }

 private:
  // Null if the slot holds neither it nor its base.
  absl::StatusOr<const PagePlan*> FindPlan(const State& state) {
    const Geometry& g = batch_.pages->pool().geometry;
    PagePlan& plan = batch_.pages->front_end().plans[request_.slot];
    if (plan.number() != request_.plan_number) {
      const std::optional<PlanRequest>& next = request_.plan;
      if (!next || (next->base != 0 && next->base != plan.number())) return nullptr;
      WINNOW_RETURN_IF_ERROR(plan.Update(state, call_.identity, *next, request_.plan_number, g));
    }
    if (plan.page_tokens() == g.page_tokens) return &plan;
    return Invalid("the pages have %d tokens each, and the plan is for pages of %d", g.page_tokens,
                   plan.page_tokens());
  }

  absl::Status ListItems() {
    const std::span<const int64_t> shape = (request_.q ? request_.q : request_.k)->shape;
    batch_.tokens = shape.empty() ? 0 : shape[0];
    WINNOW_RETURN_IF_ERROR(CheckRange("the number of tokens", batch_.tokens, 0, kMaxTokens));
    batch_.with_window = {.geometry = batch_.pages->pool().geometry, .window = plan_->window()};
    batch_.slot = request_.slot;
    work_.options = request_.options;
    work_.options.selection = plan_->selection();
    if (!plan_->Fits(batch_.tokens)) return absl::OkStatus();

    work_.items.reserve(plan_->rows().size());  // The batch points to them.
    for (int i = 0; i < std::ssize(plan_->rows()); ++i) {
      const PagePlan::Row& row = plan_->rows()[i];
      if (!batch_.pages->has(row.highest_page)) continue;
      work_.items.push_back({.layer = request_.layer, .tokens = row.rows.size()});
      if (row.prompt) work_.items.back().selection = plan_->for_prompts();
      batch_.items.push_back({.request = &work_.items.back(),
                              .first_row = row.rows.begin,
                              .tokens = row.rows.size(),
                              .length = row.length});
      batch_.table_rows.push_back(i);
    }
    return absl::OkStatus();
  }

  void FillUnreadRows() {
    const auto tokens = static_cast<int>(batch_.tokens);
    if (!plan_->Fits(tokens)) return queries_->FillUnread({0, tokens}, /*padding=*/false);
    for (const PagePlan::Row& row : plan_->rows()) {
      if (!batch_.pages->has(row.highest_page)) queries_->FillUnread(row.rows, row.padding());
    }
    queries_->FillUnread({plan_->tokens(), tokens}, /*padding=*/true);
  }

  const PageStep& request_;
  PageStepResult& result_;
  const CallOptions& call_;
  const PagePlan* plan_ = nullptr;
  BatchRequest work_;  // The same request, as that of a batch of sequences would be.
  PageBatch batch_;
  PendingCopies table_changes_;
  RowWriter::NewRows rows_;
  std::optional<RowWriter> writer_;
  std::optional<QueryStager> queries_;
  bool costly_ = false;
  bool written_ = false;
};

}  // namespace

std::unique_ptr<Job> StepPages(const PageStep& request, PageStepResult& result,
                               const CallOptions& call) {
  return std::make_unique<StepJob>(request, result, call);
}

}  // namespace winnow

#include "server/engine/pages/plan.h"

#include <algorithm>
#include <limits>

#include "kernels/settings.h"
#include "server/engine/requests/check.h"
#include "server/engine/sequences/sequences.h"

namespace winnow {
namespace {

constexpr unsigned kNoPage = std::numeric_limits<unsigned>::max();

Selection ForPrompts(const PlanRequest& request) {
  return request.prefill_mass ? Prefill{*request.prefill_mass} : kDense;
}

absl::Status CheckChanges(const PlanRequest& request, const Geometry& g) {
  const int most_pages = kMaxTokens / g.page_tokens;
  for (int least_row = 0; const auto& [row, start, pages] : request.changes) {
    WINNOW_RETURN_IF_ERROR(
        CheckRange("a change's row", row, least_row, std::ssize(request.lengths) - 1));
    WINNOW_RETURN_IF_ERROR(CheckRange("a change's start", start, 0, most_pages));
    WINNOW_RETURN_IF_ERROR(
        CheckRange("the number of pages in a row", start + std::ssize(pages), 0, most_pages));
    least_row = row + 1;
  }
  return absl::OkStatus();
}

absl::Status CheckPlan(const State& state, const PlanRequest& request, const Geometry& g) {
  const int64_t count = std::ssize(request.lengths);
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "the number of sequences", count));
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of query_starts", std::ssize(request.query_starts),
                                    count + 1, count + 1));
  if (!request.prompts.empty()) {
    WINNOW_RETURN_IF_ERROR(
        CheckRange("the length of prompts", std::ssize(request.prompts), count, count));
  }
  WINNOW_RETURN_IF_ERROR(CheckRange("window", request.window.value_or(1), 1, kMaxTokens));
  WINNOW_RETURN_IF_ERROR(CheckRange("first_head", request.first_head, 0, kMaxFirstHead));
  WINNOW_RETURN_IF_ERROR(MakeSelector(request.selection, g).status());
  WINNOW_RETURN_IF_ERROR(MakeSelector(ForPrompts(request), g).status());
  return CheckChanges(request, g);
}

}  // namespace

absl::Status PagePlan::Update(const State& state, const Identity& caller,
                              const PlanRequest& request, uint64_t number,
                              const Geometry& geometry) {
  WINNOW_RETURN_IF_ERROR(CheckPlan(state, request, geometry));
  WINNOW_ASSIGN_OR_RETURN(overhead_,
                          state.host_memory.overhead.Take(caller, HostBytesAfter(request)));
  number_ = number;
  ++version_;
  selection_ = request.selection;
  for_prompts_ = ForPrompts(request);
  page_tokens_ = geometry.page_tokens;
  window_ = static_cast<int>(request.window.value_or(0));
  first_head_ = static_cast<int>(request.first_head);
  ChangeTable(request);

  const std::span<const int> starts = request.query_starts;
  rises_ = starts.front() == 0 && std::ranges::is_sorted(starts);
  tokens_ = starts.back();
  for (size_t i = 0; rises_ && i < rows_.size(); ++i) {
    Row& row = rows_[i];
    row.rows = {starts[i], starts[i + 1]};
    row.length = request.lengths[i];
    row.prompt = !request.prompts.empty() && request.prompts[i];
    row.highest_page = HighestPage(row);
  }
  return absl::OkStatus();
}

// A vector may hold twice what it uses.
int64_t PagePlan::HostBytesAfter(const PlanRequest& request) const {
  std::vector<int64_t> sizes(request.lengths.size());
  for (size_t i = 0; request.base != 0 && i < std::min(sizes.size(), rows_.size()); ++i) {
    sizes[i] = std::ssize(rows_[i].pages);
  }
  for (const auto& [row, start, pages] : request.changes) sizes[row] = start + std::ssize(pages);
  int64_t bytes = sizeof(PagePlan);
  for (const int64_t size : sizes) bytes += 2 * (sizeof(Row) + size * sizeof(int));
  return bytes;
}

void PagePlan::ChangeTable(const PlanRequest& request) {
  if (request.base == 0) rows_.clear();
  rows_.resize(request.lengths.size());
  for (Row& row : rows_) row.changed_from = static_cast<int>(row.pages.size());
  for (const auto& [index, start, pages] : request.changes) {
    Row& row = rows_[index];
    row.changed_from = std::min(row.changed_from, start);
    row.pages.resize(start, -1);
    row.pages.insert(row.pages.end(), pages.begin(), pages.end());
    if (row.pages.capacity() > 2 * row.pages.size()) row.pages.shrink_to_fit();
  }
  if (rows_.capacity() > 2 * rows_.size()) rows_.shrink_to_fit();
}

unsigned PagePlan::HighestPage(const Row& row) const {
  const int tokens = row.rows.size();
  if (row.padding() || row.length < tokens || row.length > std::ssize(row.pages) * page_tokens_) {
    return kNoPage;
  }
  const Descriptor queries = {.position = row.length - tokens, .window = window_};
  const Range seen = queries.SeenByAny({0, tokens}).pieces(page_tokens_);
  unsigned highest = 0;
  for (int i = seen.begin; i < seen.end; ++i) highest = std::max<unsigned>(highest, row.pages[i]);
  return highest;
}

}  // namespace winnow

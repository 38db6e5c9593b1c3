#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/engine/state.h"
#include "winnow/selection.h"

namespace winnow {

// A Plan message, not yet validated.
struct PlanRequest {
  struct Change {
    int row;
    int start;
    std::span<const int> pages;
  };

  uint64_t base = 0;
  std::vector<Change> changes;
  std::span<const int> lengths;
  std::span<const int> query_starts;
  std::span<const bool> prompts;
  Selection selection;
  std::optional<double> prefill_mass;
  std::optional<int64_t> window;
  int64_t first_head = 0;
};

// The batch that one slot of a front-end holds. Its page numbers are checked once, and it then
// serves every layer with no work that grows with the context.
class PagePlan {
 public:
  // One sequence.
  struct Row {
    std::vector<int> pages;
    int changed_from = 0;  // The first of them that the previous version did not have.

    Range rows;  // Of q, k and v.
    int length = 0;
    bool prompt = false;
    // The highest page that it reads or writes. No pages have so many if it is out of range.
    unsigned highest_page = 0;

    bool padding() const { return length == 0 || rows.size() == 0; }
  };

  // Replaces it with the next, which is for pages of this geometry. After an error it is as it was.
  absl::Status Update(const State& state, const Identity& caller, const PlanRequest& request,
                      uint64_t number, const Geometry& geometry);

  uint64_t number() const { return number_; }    // The caller's for it, or 0 before the first.
  uint64_t version() const { return version_; }  // It counts the updates.
  const std::vector<Row>& rows() const { return rows_; }
  // Whether its sequences' tokens follow each other in tensors of this many.
  bool Fits(int64_t tokens) const { return rises_ && tokens_ <= tokens; }
  int tokens() const { return tokens_; }

  const Selection& selection() const { return selection_; }
  const Selection& for_prompts() const { return for_prompts_; }
  int page_tokens() const { return page_tokens_; }
  int window() const { return window_; }  // 0 for none.
  int first_head() const { return first_head_; }

 private:
  int64_t HostBytesAfter(const PlanRequest& request) const;
  void ChangeTable(const PlanRequest& request);
  unsigned HighestPage(const Row& row) const;

  uint64_t number_ = 0;
  uint64_t version_ = 0;
  std::vector<Row> rows_;
  bool rises_ = true;
  int tokens_ = 0;
  Selection selection_;
  Selection for_prompts_;
  int page_tokens_ = 0;
  int window_ = 0;
  int first_head_ = 0;
  Quota::Hold overhead_;
};

}  // namespace winnow

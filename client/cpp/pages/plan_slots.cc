#include "plan_slots.h"

#include <algorithm>
#include <span>

#include "transport/convert.h"

namespace winnow::client {
namespace {

// The entries of one row that a plan looks at. They begin with the row's `first`.
struct SeenPages {
  int64_t first = 0;
  std::span<const int> pages;

  // How many of them need not be sent to a server that has this row.
  int64_t CountKnown(const std::vector<int>& row) const {
    if (std::ssize(row) < first) return 0;
    return std::ranges::mismatch(pages, std::span(row).subspan(first)).in1 - pages.begin();
  }
};

v1::Plan EncodeOptions(const paged::PlanOptions& options) {
  v1::Plan plan;
  Encode(options.selection, *plan.mutable_selection()).IgnoreError();  // The library checked it.
  if (options.prefill) plan.set_prefill_mass(options.prefill->mass);
  if (options.window) plan.set_window(*options.window);
  plan.set_first_head(options.first_head);
  return plan;
}

// Adds the batch to the message, and returns its table. A server is not told of max_query_tokens or
// of the table's width, so a sequence that is beyond them gets a length that is out of range.
std::vector<SeenPages> ReadBatch(const paged::RemoteCall& call, const std::byte* memory,
                                 v1::Plan& plan) {
  const paged::PlanOptions& options = call.options;
  const paged::PlanLayout layout(options);
  const auto ints = [&](int64_t offset) { return reinterpret_cast<const int*>(memory + offset); };
  const int* starts = ints(layout.query_starts);
  const int64_t page_tokens = *call.spec.page_tokens;
  plan.mutable_query_starts()->Add(starts, starts + options.sequences + 1);

  std::vector<SeenPages> table(options.sequences);
  for (int64_t i = 0; i < options.sequences; ++i) {
    const int64_t tokens = int64_t{starts[i + 1]} - starts[i];
    const int64_t length = ints(layout.lengths)[i];
    const bool padding = length == 0 || tokens == 0;
    const bool valid = 0 < tokens &&
                       tokens <= std::min(length, options.max_query_tokens.value_or(length)) &&
                       length <= options.most_pages * page_tokens;
    plan.add_lengths(valid || padding ? static_cast<int>(length) : -1);
    if (options.has_prompts) plan.add_prompts(memory[layout.prompts + i] != std::byte{0});
    if (!valid) continue;
    const int64_t first_seen =
        std::max<int64_t>(0, length - tokens + 1 - options.window.value_or(length));
    const std::span row(ints(layout.table) + i * options.most_pages,
                        (length + page_tokens - 1) / page_tokens);
    table[i] = {first_seen / page_tokens, row.subspan(first_seen / page_tokens)};
  }
  return table;
}

int64_t CountKnown(const std::vector<SeenPages>& seen, const std::vector<std::vector<int>>& table) {
  int64_t known = 0;
  for (size_t i = 0; i < std::min(seen.size(), table.size()); ++i)
    known += seen[i].CountKnown(table[i]);
  return known;
}

void AddChange(int64_t row, int64_t start, std::span<const int> pages, v1::Plan& plan) {
  v1::TableChange& change = *plan.add_changes();
  change.set_row(static_cast<int>(row));
  change.set_start(static_cast<int>(start));
  change.mutable_pages()->Add(pages.begin(), pages.end());
}

}  // namespace

std::optional<int> PlanSlots::Use(uint64_t number) {
  auto* const slot = std::ranges::find(slots_, number, &Slot::number);
  if (slot == slots_.end()) return std::nullopt;
  slot->last_use = ++uses_;
  return slot - slots_.begin();
}

int PlanSlots::Add(uint64_t number, const paged::RemoteCall& call, const std::byte* memory,
                   v1::Plan& message) {
  message = EncodeOptions(call.options);
  const std::string kind = message.SerializeAsString();
  const std::vector<SeenPages> seen = ReadBatch(call, memory, message);

  // It takes the slot with the most of its table, or else the stalest. A plan that has been here
  // before is in use beside the one that took its slot, and so does not take that back.
  Slot* slot = std::ranges::min_element(slots_, {}, &Slot::last_use);
  int64_t most_known = 0;
  for (Slot& other : slots_) {
    const int64_t known =
        number > newest_ && other.kind == kind ? CountKnown(seen, other.table) : 0;
    if (known > most_known) {
      most_known = known;
      slot = &other;
    }
  }
  newest_ = std::max(newest_, number);

  const uint64_t base = most_known > 0 ? slot->number : 0;
  Table table = base > 0 ? std::move(slot->table) : Table();
  table.resize(seen.size());
  *slot = {number, ++uses_, kind, message};
  message.set_base(base);
  for (size_t i = 0; i < seen.size(); ++i) {
    const int64_t known = seen[i].CountKnown(table[i]);
    const std::span<const int> rest = seen[i].pages.subspan(known);
    if (rest.empty()) continue;
    table[i].resize(seen[i].first + known, -1);
    AddChange(static_cast<int64_t>(i), std::ssize(table[i]), rest, message);
    table[i].insert(table[i].end(), rest.begin(), rest.end());
  }
  slot->table = std::move(table);
  return static_cast<int>(slot - slots_.data());
}

v1::Plan PlanSlots::Whole(int slot) const {
  v1::Plan plan = slots_[slot].batch;
  for (int64_t row = 0; const std::vector<int>& pages : slots_[slot].table)
    AddChange(row++, 0, pages, plan);
  return plan;
}

paged::PlanNumbers PlanSlots::numbers() const {
  paged::PlanNumbers numbers;
  std::ranges::transform(slots_, numbers.begin(), &Slot::number);
  return numbers;
}

}  // namespace winnow::client

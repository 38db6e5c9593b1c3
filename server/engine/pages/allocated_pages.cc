#include "server/engine/pages/allocated_pages.h"

#include <bit>
#include <limits>

#include "server/engine/requests/check.h"

namespace winnow {
namespace {

constexpr int kMaxFrontEndBytes = 64;
// For each page, and on top. A table takes up to 16 bytes for each time that it names a page.
constexpr int64_t kTableBytesPerPage = 128;
constexpr int64_t kLeastTableBytes = 64 << 10;
// What the host knows of one row of a table, and of the gap beside it.
constexpr int64_t kHostBytesPerRow = 128;

int64_t ScalesBytes(const Geometry& g) { return int64_t{g.kv_heads} * g.head_dim * sizeof(float); }
int64_t TableBytes(int64_t count) { return kLeastTableBytes + count * kTableBytesPerPage; }

// Of one half.
int Capacity(const Page& row) { return row ? row.kind().bytes / (2 * sizeof(int)) : 0; }

std::shared_ptr<FrontEndState> FrontEndOf(Tenant& tenant, absl::string_view name) {
  std::erase_if(tenant.front_ends, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<FrontEndState>& known = tenant.front_ends[std::string(name)];
  std::shared_ptr<FrontEndState> front_end = known.lock();
  if (front_end == nullptr) known = front_end = std::make_shared<FrontEndState>(std::string(name));
  return front_end;
}

}  // namespace

AllocatedPages::AllocatedPages(const State& state, Tenant& tenant, const Geometry& geometry,
                               int count, Page memory)
    : tenant_(tenant),
      host_memory_(state.host_memory.overhead),
      pool_(Layout{geometry}.PoolIn(tenant.memory)),
      count_(count),
      memory_(std::move(memory)),
      kv_{memory_.address(), tenant.memory.device.Rounded(geometry.kv_page_bytes())},
      representations_{kv_.at(count),
                       tenant.memory.device.Rounded(geometry.representation_page_bytes())},
      table_arena_(std::span(representations_.at(count), TableBytes(count))) {
  tenant_.allocated_bytes += memory_.kind().bytes;
}

absl::StatusOr<std::shared_ptr<AllocatedPages>> AllocatedPages::Create(const State& state,
                                                                       Tenant& tenant,
                                                                       const NewPages& request,
                                                                       PendingCopies& copies) {
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of front_end", std::ssize(request.front_end), 1, kMaxFrontEndBytes));
  WINNOW_ASSIGN_OR_RETURN(const Geometry g, ParseGeometry(request.spec));
  std::optional<Tensor> scales;
  if (request.channel_scales) {
    WINNOW_ASSIGN_OR_RETURN(scales,
                            ParseChannelScales(*request.channel_scales, g, {g.kv_heads, g.head_dim},
                                               "[kv_heads, head_dim]"));
  }
  Account& account = tenant.memory.device;
  const int64_t page_bytes =
      account.Rounded(g.kv_page_bytes()) + account.Rounded(g.representation_page_bytes());
  const int64_t count = request.count;
  WINNOW_RETURN_IF_ERROR(CheckRange(
      "count", count, 1,
      std::min<int64_t>(std::numeric_limits<int>::max(), (int64_t{1} << 62) / page_bytes)));
  WINNOW_ASSIGN_OR_RETURN(const Seconds lease, ChooseLease(request.lease_seconds, state.options));
  WINNOW_ASSIGN_OR_RETURN(Quota::Hold overhead, state.host_memory.overhead.Take(
                                                    tenant.identity, 2 * sizeof(AllocatedPages)));
  const int64_t scales_offset = RoundUp(count * page_bytes + TableBytes(count), 256);
  WINNOW_ASSIGN_OR_RETURN(Page memory,
                          account.Allocate(account.Rounded(scales_offset + ScalesBytes(g))));

  std::shared_ptr<AllocatedPages> pages(
      new AllocatedPages(state, tenant, g, static_cast<int>(count), memory));
  pages->lease = lease;
  pages->overhead = std::move(overhead);
  pages->front_end_ = FrontEndOf(tenant, request.front_end);
  // The caller sets the lengths, and could otherwise read what another tenant has left here.
  copies.Zero(memory.address(), count * page_bytes);
  if (scales) {
    copies.Upload(scales->as<float>(), memory.address() + scales_offset);
    pages->channel_scales_ = {reinterpret_cast<float*>(memory.address() + scales_offset)};
  }
  return pages;
}

absl::StatusOr<std::shared_ptr<AllocatedPages>> AllocatedPages::Use(const State& state,
                                                                    const Tenant& tenant,
                                                                    const PageCall& call) {
  auto pages = tenant.Use<AllocatedPages>(call.pages, state.options.now());
  if (pages == nullptr) {
    return absl::NotFoundError("pages lost: " + tenant.handles.ExplainLoss(call.pages));
  }
  FrontEndState& front_end = pages->front_end();
  if (call.front_end != front_end.name) {
    return Invalid("front_end is %s, and must be the one that allocated the pages",
                   Quote(call.front_end));
  }
  if (call.serial < front_end.serial) {
    return Unready("serial is %d, and must be at least the front-end's latest, which is %d",
                   call.serial, front_end.serial);
  }
  front_end.serial = call.serial;
  return pages;
}

void AllocatedPages::Copy(int source, int target, PendingCopies& copies) const {
  for (const Array& array : {kv_, representations_}) {
    copies.Copy(array.at(source), array.at(target), array.stride);
  }
}

absl::Status AllocatedPages::UpdateTable(uint32_t slot, const PagePlan& plan,
                                         PendingCopies& copies) {
  Table& table = tables_[slot];
  if (table.version == plan.version()) return absl::OkStatus();
  const bool follows = table.version + 1 == plan.version() && table.version > 0;
  const std::vector<PagePlan::Row>& rows = plan.rows();
  if (const int64_t bytes = (std::ssize(rows) + 1) * kHostBytesPerRow;
      bytes > table.overhead.amount()) {
    WINNOW_ASSIGN_OR_RETURN(table.overhead, host_memory_.Take(tenant_.identity, bytes));
  }
  // If a row finds no memory, the earlier rows' copies are never made.
  table.version = 0;
  table.rows.resize(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    WINNOW_RETURN_IF_ERROR(
        UpdateRow(rows[i].pages, follows ? rows[i].changed_from : 0, table.rows[i], copies));
  }
  table.version = plan.version();
  return absl::OkStatus();
}

absl::Status AllocatedPages::UpdateRow(const std::vector<int>& pages, int from, Page& row,
                                       PendingCopies& copies) {
  const auto size = static_cast<int>(pages.size());
  if (size > Capacity(row) || std::max(size, 32) * 4 < Capacity(row)) {
    row = {};
    const int64_t bytes = 2 * sizeof(int) * std::bit_ceil(std::max<size_t>(size, 32));
    absl::StatusOr<Page> memory = table_account_.Allocate(bytes);
    if (!memory.ok()) memory = tenant_.memory.device.Allocate(bytes);
    WINNOW_ASSIGN_OR_RETURN(row, std::move(memory));
    from = 0;
  }
  if (from == size) return absl::OkStatus();

  const Arena& arena = tenant_.memory.device.arena();
  std::vector<int> numbers(size - from);
  for (auto* half = reinterpret_cast<int*>(row.address());
       const Array& array : {kv_, representations_}) {
    // A sequence that names a page out of range is never launched.
    std::ranges::transform(std::span(pages).subspan(from), numbers.begin(), [&](int page) {
      return arena.NumberOf(array.at(has(page) ? page : 0));
    });
    copies.Upload<int>(numbers, half + from);
    half += Capacity(row);
  }
  return absl::OkStatus();
}

Descriptor AllocatedPages::Describe(uint32_t slot, int row) const {
  const Page& numbers = tables_.at(slot).rows[row];
  const int64_t first = (numbers.address() - pool_.representations.base) / int{sizeof(int)};
  return {.kv_table = first, .representation_table = first + Capacity(numbers)};
}

}  // namespace winnow

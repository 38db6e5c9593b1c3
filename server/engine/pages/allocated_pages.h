// What the server keeps of pages that a front-end numbers itself.
#pragma once

#include <map>
#include <memory>

#include "server/engine/pages/pages.h"
#include "server/engine/pages/pending_copies.h"

namespace winnow {

// What all the pages of one front-end share.
struct FrontEndState {
  std::string name;
  uint64_t serial = 0;                 // Of its latest call.
  std::map<uint32_t, PagePlan> plans;  // By slot.
};

// One layer's. They lie in the arena, at the distance that sequences' pages have there, so a launch
// can serve both.
class AllocatedPages final : public Leased {
 public:
  // Their contents are undefined until the copies have been made.
  static absl::StatusOr<std::shared_ptr<AllocatedPages>> Create(const State& state, Tenant& tenant,
                                                                const NewPages& request,
                                                                PendingCopies& copies);
  // Those that a call names, if it is no older than its front-end's latest. It then is the latest.
  static absl::StatusOr<std::shared_ptr<AllocatedPages>> Use(const State& state,
                                                             const Tenant& tenant,
                                                             const PageCall& call);

  AllocatedPages(const AllocatedPages&) = delete;
  AllocatedPages& operator=(const AllocatedPages&) = delete;
  ~AllocatedPages() override { tenant_.allocated_bytes -= memory_.kind().bytes; }

  FrontEndState& front_end() const { return *front_end_; }
  const PagePool& pool() const { return pool_; }
  bool has(unsigned page) const { return page < static_cast<unsigned>(count_); }
  int count() const { return count_; }
  ChannelScales channel_scales() const { return channel_scales_; }

  void Copy(int source, int target, PendingCopies& copies) const;

  // Kernels number pages through the whole arena, so each layer has its own copy of a slot's table.
  // This brings it up to date, by the plan's changes alone if it has the version before.
  absl::Status UpdateTable(uint32_t slot, const PagePlan& plan, PendingCopies& copies);
  // One row of that table.
  Descriptor Describe(uint32_t slot, int row) const;

 private:
  // Equal pieces of memory, one for each page.
  struct Array {
    Address base;
    int64_t stride;

    Address at(int page) const { return base + page * stride; }
  };

  // A row has two halves: the numbers of keys and values, and those of representations.
  struct Table {
    uint64_t version = 0;
    std::vector<Page> rows;
    Quota::Hold overhead;
  };

  AllocatedPages(const State& state, Tenant& tenant, const Geometry& geometry, int count,
                 Page memory);

  absl::Status UpdateRow(const std::vector<int>& pages, int from, Page& row, PendingCopies& copies);

  Tenant& tenant_;
  Quota& host_memory_;
  std::shared_ptr<FrontEndState> front_end_;
  PagePool pool_;
  int count_;
  Page memory_;
  Array kv_;
  Array representations_;
  ChannelScales channel_scales_;
  // The end of the memory is set aside for tables, so that steps go on in a pool that is full.
  Arena table_arena_;
  Account table_account_{table_arena_, "memory"};
  std::map<uint32_t, Table> tables_;
};

}  // namespace winnow

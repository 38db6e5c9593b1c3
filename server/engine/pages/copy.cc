#include "server/engine/pages/allocated_pages.h"
#include "server/engine/requests/check.h"

namespace winnow {
namespace {

// What the host notes of a pair.
constexpr int64_t kHostBytesPerPair = 256;

class CopyJob final : public Job {
 public:
  CopyJob(const PagePairs& request, const CallOptions& call) : request_(request), call_(call) {}

  bool lengthy() const override { return costly_; }

  absl::Status Start(State& state, Tenant& tenant, const Launch& /*launch*/) override {
    WINNOW_ASSIGN_OR_RETURN(pages_, AllocatedPages::Use(state, tenant, request_));
    const int64_t count = std::ssize(request_.sources);
    WINNOW_RETURN_IF_ERROR(CheckRange("the length of sources", count, 0, pages_->count()));
    WINNOW_RETURN_IF_ERROR(
        CheckRange("the length of targets", std::ssize(request_.targets), count, count));
    WINNOW_RETURN_IF_ERROR(call_.memory->Add(count * kHostBytesPerPair));
    for (int64_t i = 0; i < count; ++i) {
      const int source = request_.sources[i];
      const int target = request_.targets[i];
      if (pages_->has(source) && pages_->has(target)) pages_->Copy(source, target, copies_);
    }
    costly_ = 2 * count * pages_->pool().geometry.kv_page_bytes() > state.options.slice_bytes;
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    return launch.Join(pages_->pool(), 0) && copies_.Stage(launch);
  }

  bool undoable() const override { return false; }

 private:
  const PagePairs& request_;
  const CallOptions& call_;
  std::shared_ptr<AllocatedPages> pages_;
  bool costly_ = false;
  PendingCopies copies_;
};

}  // namespace

std::unique_ptr<Job> CopyPages(const PagePairs& request, const CallOptions& call) {
  return std::make_unique<CopyJob>(request, call);
}

}  // namespace winnow

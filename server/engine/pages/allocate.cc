#include "server/engine/pages/allocated_pages.h"
#include "server/engine/requests/check.h"

namespace winnow {
namespace {

// The pages get their handle only once they are zero.
class AllocateJob final : public Job {
 public:
  AllocateJob(const NewPages& request, Allocation& allocation)
      : request_(request), allocation_(allocation) {}

  bool lengthy() const override { return true; }

  absl::Status Start(State& state, Tenant& tenant, const Launch& /*launch*/) override {
    WINNOW_RETURN_IF_ERROR(CheckKey(request_.idempotency_key));
    pages_ = tenant.handles.FindMade<AllocatedPages>(request_.idempotency_key, 0);
    if (pages_ != nullptr) return absl::OkStatus();
    if (state.draining()) {
      return absl::UnavailableError("the server is draining, and allocates no new pages");
    }
    WINNOW_ASSIGN_OR_RETURN(pages_, AllocatedPages::Create(state, tenant, request_, copies_));
    is_new_ = true;
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    return launch.Join(pages_->pool(), 0) && copies_.Stage(launch);
  }

  void Finish(State& state, Tenant& tenant, Seconds /*compute*/) override {
    if (is_new_) {
      pages_ = tenant.handles.AddOnce<AllocatedPages>(request_.idempotency_key, 0,
                                                      state.options.now(), [&] { return pages_; });
    }
    allocation_ = {pages_->handle, pages_->lease, pages_->pool().geometry,
                   state.backend.gpu_uuid()};
  }

 private:
  const NewPages& request_;
  Allocation& allocation_;
  std::shared_ptr<AllocatedPages> pages_;
  bool is_new_ = false;
  PendingCopies copies_;
};

}  // namespace

std::unique_ptr<Job> AllocatePages(const NewPages& request, Allocation& allocation) {
  return std::make_unique<AllocateJob>(request, allocation);
}

}  // namespace winnow

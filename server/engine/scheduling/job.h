#pragma once

#include "absl/status/status.h"
#include "server/engine/scheduling/launch.h"
#include "server/engine/state.h"

namespace winnow {

// A request on its way through the scheduler. It is started once, staged until it is complete, and
// finished after the launch that completed it has run. The tenant that it is given is its caller's.
class Job {
 public:
  virtual ~Job() = default;

  // Whether it runs in slices, between the launches of those that are not. Start() may find that it
  // must.
  virtual bool lengthy() const { return false; }
  // Validates the request, and takes all that it needs. On an error nothing has changed; after
  // success nothing can fail but the device, which is what INTERNAL means here.
  virtual absl::Status Start(State& state, Tenant& tenant, const Launch& launch) = 0;
  // Adds as much as fits and is allowed, which in an empty launch is always something. Returns
  // whether that was all. Its previous launch may still be running.
  virtual bool Stage(Launch& /*launch*/) { return true; }
  // `compute` is the device's time in the launches that it had a part in.
  virtual void Finish(State& /*state*/, Tenant& /*tenant*/, Seconds /*compute*/) {}

  // A lengthy job that is no longer wanted is staged only until it is undoable. Once its launches
  // have run, Undo() takes the place of Finish(), and leaves all as it was before Start().
  virtual bool undoable() const { return true; }
  virtual void Undo() {}
};

// A job that Start() completes.
class ImmediateJob final : public Job {
 public:
  using Work = std::function<absl::Status(State&, Tenant&)>;

  explicit ImmediateJob(Work work) : work_(std::move(work)) {}
  absl::Status Start(State& state, Tenant& tenant, const Launch& /*launch*/) override {
    return work_(state, tenant);
  }

 private:
  Work work_;
};

}  // namespace winnow

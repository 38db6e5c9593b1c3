#pragma once

#include <thread>

#include "server/engine/scheduling/scheduler.h"

namespace winnow {

// Runs the state's audits while no request is waiting, and tells the observer what they show.
class Auditor {
 public:
  Auditor(State& state, Scheduler& scheduler)
      : state_(state), scheduler_(scheduler), thread_([this] { Serve(); }) {}
  ~Auditor() { state_.audits.Close(); }

 private:
  void Serve();

  State& state_;
  Scheduler& scheduler_;
  std::jthread thread_;
};

}  // namespace winnow

#pragma once

#include <chrono>
#include <stop_token>
#include <vector>

#include "workload.h"

namespace winnow::load {

using Clock = std::chrono::steady_clock;

struct Plan {
  int64_t batch;
  int64_t context;
  int64_t layers;
  int in_flight;
  double rate;  // Steps per second. 0 for a closed loop.
  AttentionOptions options;
};

// In seconds.
struct Samples {
  std::vector<double> round_trips;
  std::vector<double> kernels;
  std::vector<double> appends;  // Per byte.
  int64_t refused = 0;
};

// One client. It holds a batch of sequences for each step in flight, and takes them through
// `plan.layers` layers from its own first one.
class FrontEnd {
 public:
  FrontEnd(Client client, Cache cache, int64_t first_layer, const Plan& plan,
           const Workload& workload);
  FrontEnd(const FrontEnd&) = delete;
  FrontEnd& operator=(const FrontEnd&) = delete;
  ~FrontEnd() { client_.Release(sequences_).IgnoreError(); }

  // Creates the sequences, and appends their contexts.
  absl::Status Fill(Samples& samples);
  // In an open loop, a step's time counts from when it was due, however late it was sent.
  absl::Status Decode(Clock::time_point end, Samples& samples);
  // Appends one context after another, and keeps none.
  absl::Status KeepAppending(const std::stop_token& stop, Samples& samples);

 private:
  absl::Status AppendContext(const Sequence& sequence, int64_t layer, Samples& samples);
  AttentionFuture Step();
  // Takes every sequence back to its context.
  absl::Status Rewind();

  Client client_;
  Cache cache_;
  int64_t first_layer_;
  const Plan& plan_;
  const Workload& workload_;
  std::vector<Sequence> sequences_;
  std::vector<Item> items_;
  int64_t steps_ = 0;
};

}  // namespace winnow::load

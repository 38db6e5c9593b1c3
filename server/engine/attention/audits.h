#pragma once

#include <deque>
#include <optional>
#include <random>

#include "absl/synchronization/mutex.h"
#include "server/engine/options.h"
#include "server/engine/requests/batch_request.h"

namespace winnow {

struct QueryPlan;

// One token of a sparse step, to be repeated densely. It holds no pages: tokens do not change once
// written, so the sequence's own will do unless it has been truncated since.
struct Audit {
  // The Attend, which views this.
  BatchRequest Request(const Selection& selection) const;

  Identity identity;
  std::string cache;
  std::string sequence;
  uint64_t truncation_serial;
  int64_t layer;
  int64_t position;
  Tensor q;
  double scale;
  std::optional<double> soft_cap;
  std::optional<Tensor> sink_logits;
  // If the step sampled, how.
  std::optional<Selection> sampled;
  // What the sparse step gave.
  std::string output;
  std::string lse;
};

// The audits that wait for the device to be idle. Thread-safe.
class Audits {
 public:
  static constexpr size_t kMostWaiting = 64;

  explicit Audits(const EngineOptions& options) : options_(options), chosen_(options.audit_rate) {}

  // Keeps the last token of a share of the plan's sparse items. For the scheduler's leader alone.
  void Sample(const Identity& identity, const QueryPlan& plan, const std::byte* output,
              const std::byte* lse);
  // Waits for one, or returns none once closed.
  std::optional<Audit> Take();
  void Close();

 private:
  bool Ready() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !waiting_.empty(); }

  const EngineOptions& options_;
  std::minstd_rand random_;
  std::bernoulli_distribution chosen_;

  absl::Mutex mutex_;
  std::deque<Audit> waiting_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace winnow

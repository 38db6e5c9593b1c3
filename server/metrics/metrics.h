#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "prometheus/counter.h"
#include "prometheus/exposer.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "server/engine/options.h"

namespace winnow {

// What the engine does, as Prometheus metrics. docs/server.md lists them.
class Metrics final : public Observer {
 public:
  Metrics();

  // Serves /metrics on HOST:PORT, and returns that with the port that was picked.
  absl::StatusOr<std::string> Serve(const std::string& address);

  void OnRequest(const std::string& method, absl::StatusCode code, Seconds elapsed) override;
  void OnLaunch(int requests, Seconds compute) override;
  void OnAttention(int64_t bytes_read, int64_t dense_bytes) override;
  void OnAudit(std::span<const float> kept_mass, double output_error) override;
  void OnFetch(int64_t hits, int64_t misses, int64_t bytes) override;
  void OnAuditDropped() override;
  void OnUsage(const Usage& usage) override;
  void OnLanes(int open) override { lanes_.Set(open); }

 private:
  struct RequestSeries {
    prometheus::Counter* count = nullptr;
    prometheus::Histogram* seconds = nullptr;
  };

  std::shared_ptr<prometheus::Registry> registry_;
  prometheus::Family<prometheus::Counter>& requests_;
  prometheus::Family<prometheus::Histogram>& request_seconds_;
  prometheus::Histogram& compute_seconds_;
  prometheus::Histogram& launch_requests_;
  prometheus::Counter& read_bytes_;
  prometheus::Counter& dense_bytes_;
  prometheus::Histogram& kept_mass_;
  prometheus::Histogram& output_error_;
  prometheus::Counter& audits_dropped_;
  prometheus::Gauge& pool_bytes_;
  prometheus::Gauge& free_bytes_;
  prometheus::Gauge& pages_;
  prometheus::Gauge& caches_;
  prometheus::Gauge& sequences_;
  prometheus::Gauge& stored_;
  prometheus::Gauge& lanes_;
  prometheus::Gauge& host_pool_bytes_;
  prometheus::Gauge& host_free_bytes_;
  prometheus::Counter& hot_hits_;
  prometheus::Counter& hot_misses_;
  prometheus::Counter& fetched_bytes_;
  // Finding a series by its labels takes microseconds.
  absl::Mutex mutex_;
  absl::flat_hash_map<std::pair<std::string, absl::StatusCode>, RequestSeries> series_
      ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace winnow

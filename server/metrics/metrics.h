#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "server/engine/engine.h"

namespace winnow {

// What the engine does, as Prometheus metrics. docs/monitoring.md lists them.
class Metrics final : public Observer {
 public:
  // In Prometheus's text format.
  std::string Scrape(Engine& engine);

  void OnRequest(const std::string& method, absl::StatusCode code, Seconds elapsed) override;
  void OnQueued(Seconds elapsed) override { queue_seconds_.Observe(elapsed.count()); }
  void OnTransfer(Seconds elapsed) override { transfer_seconds_.Observe(elapsed.count()); }
  void OnBatch(int sequences) override { batch_size_.Observe(sequences); }
  void OnLaunch(int requests, Seconds compute) override;
  void OnAttention(ReadBytes all, ReadBytes sparse) override;
  void OnAudit(std::span<const float> kept_mass, double output_error) override;
  void OnFetch(int64_t hits, int64_t misses, int64_t bytes) override;
  void OnAuditDropped() override { audits_dropped_.Increment(); }
  void OnStreams(int open) override { streams_.Set(open); }
  void OnLanes(int open) override { lanes_.Set(open); }

 private:
  using Counter = prometheus::Counter;
  using Gauge = prometheus::Gauge;
  using Histogram = prometheus::Histogram;
  using Bounds = Histogram::BucketBoundaries;

  struct RequestSeries {
    Counter* count = nullptr;
    Histogram* seconds = nullptr;
  };

  static Bounds Doublings(double first, int count);
  // From about a microsecond to 10 seconds.
  static Bounds Times() { return Doublings(1.25e-6, 24); }

  template <typename T>
  prometheus::Family<T>& Family(const std::string& name, const char* help) {
    return prometheus::detail::Builder<T>().Name("winnow_" + name).Help(help).Register(registry_);
  }
  Counter& Count(const char* name, const char* help) { return Family<Counter>(name, help).Add({}); }
  Gauge& Level(const char* name, const char* help) { return Family<Gauge>(name, help).Add({}); }
  Histogram& Spread(const char* name, const char* help, const Bounds& bounds) {
    return Family<Histogram>(name, help).Add({}, bounds);
  }

  prometheus::Registry registry_;
  prometheus::Family<Counter>& requests_ =
      Family<Counter>("requests_total", "Requests, by method and status code.");
  prometheus::Family<Histogram>& request_seconds_ =
      Family<Histogram>("request_seconds", "Time in the engine, queueing included, by method.");
  Histogram& queue_seconds_ =
      Spread("queue_seconds", "Time that work waited for its first launch.", Times());
  Histogram& transfer_seconds_ =
      Spread("transfer_seconds",
             "Time receiving the rest of a session's call, and sending its reply.", Times());
  Histogram& compute_seconds_ = Spread("compute_seconds", "The device's time per launch.", Times());
  Histogram& batch_size_ = Spread("batch_size", "Sequences per request.", Doublings(1, 13));
  Histogram& launch_requests_ =
      Spread("launch_requests", "Requests that shared a launch.", Doublings(1, 11));
  Counter& read_bytes_ =
      Count("read_bytes_total", "Keys, values and representations read by attention.");
  Counter& dense_bytes_ = Count("dense_bytes_total", "What dense attention would have read.");
  Counter& sparse_read_bytes_ =
      Count("sparse_read_bytes_total", "What queries with a budget read.");
  Counter& sparse_dense_bytes_ =
      Count("sparse_dense_bytes_total", "What dense attention would have read for those.");
  Histogram& kept_mass_ = Spread(
      "audit_kept_mass", "The share of attention mass that audited steps read, per query head.",
      {0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999});
  Histogram& output_error_ =
      Spread("audit_output_error", "The relative error of audited steps' outputs.",
             Doublings(1.0 / 1024, 12));
  Counter& audits_dropped_ =
      Count("audits_dropped_total", "Sampled steps that could not be audited.");
  Gauge& pool_bytes_ = Level("pool_bytes", "The size of the pool.");
  Gauge& free_bytes_ = Level("pool_free_bytes", "What is free of the pool.");
  Gauge& host_pool_bytes_ = Level("host_pool_bytes", "The size of the host pool.");
  Gauge& host_free_bytes_ = Level("host_pool_free_bytes", "What is free of the host pool.");
  Gauge& overhead_bytes_ = Level("overhead_bytes", "The host memory that --max_overhead allows.");
  Gauge& overhead_free_bytes_ = Level("overhead_free_bytes", "What is free of that.");
  Gauge& heap_bytes_ = Level("heap_bytes", "All that the process has from malloc.");
  Gauge& pages_ = Level("pages", "Pages in use.");
  prometheus::Family<Gauge>& tier_pages_ = Family<Gauge>("tier_pages", "Pages in use, by tier.");
  Gauge& device_pages_ = tier_pages_.Add({{"tier", "device"}});
  Gauge& host_pages_ = tier_pages_.Add({{"tier", "host"}});
  Gauge& caches_ = Level("caches", "Caches declared.");
  Gauge& sequences_ = Level("sequences", "Live sequences.");
  Gauge& stored_ = Level("stored", "Stored tensors, patterns and matrices.");
  Gauge& allocated_bytes_ =
      Level("allocated_bytes", "What front-ends' own pages take of the pool.");
  Gauge& streams_ = Level("streams", "Open gRPC sessions.");
  Gauge& lanes_ = Level("lanes", "Open shared-memory lanes.");
  Gauge& draining_ = Level("draining", "1 while the server refuses new sequences.");
  Counter& hot_hits_ = Count("hot_hits_total", "Selected tokens that were hot.");
  Counter& hot_misses_ = Count("hot_misses_total", "Selected tokens that were not hot.");
  Counter& fetched_bytes_ =
      Count("fetched_bytes_total", "Keys and values that attention read from host memory.");

  // Finding a series by its labels takes microseconds.
  absl::Mutex mutex_;
  absl::flat_hash_map<std::pair<std::string, absl::StatusCode>, RequestSeries> series_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow

#include "server/metrics/metrics.h"

#include <malloc.h>

#include "prometheus/text_serializer.h"

namespace winnow {

Metrics::Bounds Metrics::Doublings(double first, int count) {
  Bounds bounds = {first};
  while (std::ssize(bounds) < count) bounds.push_back(2 * bounds.back());
  return bounds;
}

void Metrics::OnRequest(const std::string& method, absl::StatusCode code, Seconds elapsed) {
  absl::MutexLock lock(&mutex_);
  RequestSeries& series = series_[{method, code}];
  if (series.count == nullptr) {
    series = {&requests_.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}}),
              &request_seconds_.Add({{"method", method}}, Times())};
  }
  series.count->Increment();
  series.seconds->Observe(elapsed.count());
}

void Metrics::OnLaunch(int requests, Seconds compute) {
  launch_requests_.Observe(requests);
  compute_seconds_.Observe(compute.count());
}

void Metrics::OnAttention(ReadBytes all, ReadBytes sparse) {
  read_bytes_.Increment(static_cast<double>(all.read));
  dense_bytes_.Increment(static_cast<double>(all.dense));
  sparse_read_bytes_.Increment(static_cast<double>(sparse.read));
  sparse_dense_bytes_.Increment(static_cast<double>(sparse.dense));
}

void Metrics::OnAudit(std::span<const float> kept_mass, double output_error) {
  for (const float share : kept_mass) kept_mass_.Observe(share);
  output_error_.Observe(output_error);
}

void Metrics::OnFetch(int64_t hits, int64_t misses, int64_t bytes) {
  hot_hits_.Increment(static_cast<double>(hits));
  hot_misses_.Increment(static_cast<double>(misses));
  fetched_bytes_.Increment(static_cast<double>(bytes));
}

std::string Metrics::Scrape(Engine& engine) {
  const Usage usage = engine.usage();
  pool_bytes_.Set(static_cast<double>(usage.device.total_bytes));
  free_bytes_.Set(static_cast<double>(usage.device.free_bytes));
  host_pool_bytes_.Set(static_cast<double>(usage.host.total_bytes));
  host_free_bytes_.Set(static_cast<double>(usage.host.free_bytes));
  pages_.Set(static_cast<double>(usage.device.pages + usage.host.pages));
  device_pages_.Set(static_cast<double>(usage.device.pages));
  host_pages_.Set(static_cast<double>(usage.host.pages));
  draining_.Set(engine.draining() ? 1 : 0);
  caches_.Set(static_cast<double>(usage.caches));
  sequences_.Set(static_cast<double>(usage.sequences));
  stored_.Set(static_cast<double>(usage.stored));
  allocated_bytes_.Set(static_cast<double>(usage.allocated_bytes));
  Quota& overhead = engine.host_memory().overhead;
  overhead_bytes_.Set(static_cast<double>(overhead.limit()));
  overhead_free_bytes_.Set(static_cast<double>(overhead.limit() - overhead.used()));
  const struct mallinfo2 heap = mallinfo2();
  heap_bytes_.Set(static_cast<double>(heap.uordblks + heap.hblkhd));
  return prometheus::TextSerializer().Serialize(registry_.Collect());
}

}  // namespace winnow

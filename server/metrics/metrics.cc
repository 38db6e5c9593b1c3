#include "server/metrics/metrics.h"

#include "absl/strings/str_cat.h"
#include "server/engine/check.h"

namespace winnow {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::BuildHistogram;
using Bounds = prometheus::Histogram::BucketBoundaries;

Bounds Doublings(double first, int count) {
  Bounds bounds = {first};
  while (std::ssize(bounds) < count) bounds.push_back(2 * bounds.back());
  return bounds;
}

// From 5 microseconds to 10 seconds.
const Bounds& TimeBuckets() {
  static const auto kBuckets = Doublings(5e-6, 22);
  return kBuckets;
}

auto& Family(auto builder, prometheus::Registry& registry, const char* name, const char* help) {
  return builder.Name(absl::StrCat("winnow_", name)).Help(help).Register(registry);
}

}  // namespace

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      requests_(Family(BuildCounter(), *registry_, "requests_total",
                       "Requests, by method and status code.")),
      request_seconds_(Family(BuildHistogram(), *registry_, "request_seconds",
                              "Time in the engine, queueing included, by method.")),
      compute_seconds_(
          Family(BuildHistogram(), *registry_, "compute_seconds", "The device's time per launch.")
              .Add({}, TimeBuckets())),
      launch_requests_(
          Family(BuildHistogram(), *registry_, "launch_requests", "Requests that shared a launch.")
              .Add({}, Doublings(1, 11))),
      read_bytes_(Family(BuildCounter(), *registry_, "read_bytes_total",
                         "Keys, values and representations read by attention.")
                      .Add({})),
      dense_bytes_(Family(BuildCounter(), *registry_, "dense_bytes_total",
                          "What dense attention would have read.")
                       .Add({})),
      kept_mass_(
          Family(BuildHistogram(), *registry_, "audit_kept_mass",
                 "The share of attention mass that audited steps read, per query head.")
              .Add({}, Bounds{0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999})),
      output_error_(Family(BuildHistogram(), *registry_, "audit_output_error",
                           "The relative error of audited steps' outputs.")
                        .Add({}, Doublings(1.0 / 1024, 12))),
      audits_dropped_(Family(BuildCounter(), *registry_, "audits_dropped_total",
                             "Sampled steps that could not be audited.")
                          .Add({})),
      pool_bytes_(Family(BuildGauge(), *registry_, "pool_bytes", "The size of the pool.").Add({})),
      free_bytes_(
          Family(BuildGauge(), *registry_, "pool_free_bytes", "What is free of the pool.").Add({})),
      pages_(Family(BuildGauge(), *registry_, "pages", "Pages in use.").Add({})),
      caches_(Family(BuildGauge(), *registry_, "caches", "Caches declared.").Add({})),
      sequences_(Family(BuildGauge(), *registry_, "sequences", "Live sequences.").Add({})),
      stored_(Family(BuildGauge(), *registry_, "stored", "Stored tensors, patterns and matrices.")
                  .Add({})),
      lanes_(Family(BuildGauge(), *registry_, "lanes", "Open shared-memory lanes.").Add({})),
      host_pool_bytes_(
          Family(BuildGauge(), *registry_, "host_pool_bytes", "The size of the host pool.")
              .Add({})),
      host_free_bytes_(
          Family(BuildGauge(), *registry_, "host_pool_free_bytes", "What is free of the host pool.")
              .Add({})),
      hot_hits_(
          Family(BuildCounter(), *registry_, "hot_hits_total", "Selected blocks that were hot.")
              .Add({})),
      hot_misses_(Family(BuildCounter(), *registry_, "hot_misses_total",
                         "Selected blocks that were not hot.")
                      .Add({})),
      fetched_bytes_(Family(BuildCounter(), *registry_, "fetched_bytes_total",
                            "Keys and values that attention read from host memory.")
                         .Add({})) {}

absl::StatusOr<std::string> Metrics::Serve(const std::string& address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", Quote(address), ": it must be a free HOST:PORT"));
  }
  exposer_->RegisterCollectable(registry_);
  return absl::StrCat(address.substr(0, address.rfind(':')), ":",
                      exposer_->GetListeningPorts().front());
}

void Metrics::OnRequest(const std::string& method, absl::StatusCode code, Seconds elapsed) {
  absl::MutexLock lock(&mutex_);
  RequestSeries& series = series_[{method, code}];
  if (series.count == nullptr) {
    series = {&requests_.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}}),
              &request_seconds_.Add({{"method", method}}, TimeBuckets())};
  }
  series.count->Increment();
  series.seconds->Observe(elapsed.count());
}

void Metrics::OnLaunch(int requests, Seconds compute) {
  launch_requests_.Observe(requests);
  compute_seconds_.Observe(compute.count());
}

void Metrics::OnAttention(int64_t bytes_read, int64_t dense_bytes) {
  read_bytes_.Increment(static_cast<double>(bytes_read));
  dense_bytes_.Increment(static_cast<double>(dense_bytes));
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

void Metrics::OnAuditDropped() { audits_dropped_.Increment(); }

void Metrics::OnUsage(const Usage& usage) {
  pool_bytes_.Set(static_cast<double>(usage.total_bytes));
  free_bytes_.Set(static_cast<double>(usage.free_bytes));
  host_pool_bytes_.Set(static_cast<double>(usage.host_total_bytes));
  host_free_bytes_.Set(static_cast<double>(usage.host_free_bytes));
  pages_.Set(static_cast<double>(usage.pages));
  caches_.Set(static_cast<double>(usage.caches));
  sequences_.Set(static_cast<double>(usage.sequences));
  stored_.Set(static_cast<double>(usage.stored));
}

}  // namespace winnow

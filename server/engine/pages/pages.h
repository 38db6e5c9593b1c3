// Requests about pages that a front-end numbers itself. proto/winnow/v1/pages.proto explains their
// fields. A job refers to its arguments until it is done, and must have its front-end to itself.
#pragma once

#include <memory>

#include "server/engine/pages/plan.h"
#include "server/engine/requests/batch_request.h"
#include "server/engine/requests/geometry_request.h"
#include "server/engine/scheduling/job.h"
#include "winnow/results.h"

namespace winnow {

struct NewPages {
  absl::string_view front_end;
  GeometryRequest spec;
  int64_t count = 0;
  std::optional<InputTensor> channel_scales;
  absl::string_view idempotency_key;
  std::optional<double> lease_seconds;
};

struct Allocation {
  std::string handle;
  Seconds lease{};
  Geometry geometry;
  std::string gpu_uuid;
};

std::unique_ptr<Job> AllocatePages(const NewPages& request, Allocation& allocation);

// Which pages a call is for, and its place among its front-end's calls.
struct PageCall {
  absl::string_view front_end;
  absl::string_view pages;
  uint64_t serial = 0;
};

struct PageStep : PageCall {
  uint32_t slot = 0;
  uint64_t plan_number = 0;
  std::optional<PlanRequest> plan;
  std::optional<InputTensor> q;
  std::optional<InputTensor> k;
  std::optional<InputTensor> v;
  int64_t layer = 0;
  BatchRequest::Options options;
};

struct PageStepResult {
  bool plan_is_unknown = false;
  AttentionResult attention;
};

std::unique_ptr<Job> StepPages(const PageStep& request, PageStepResult& result,
                               const CallOptions& call);

struct PagePairs : PageCall {
  std::span<const int> sources;
  std::span<const int> targets;
};

std::unique_ptr<Job> CopyPages(const PagePairs& request, const CallOptions& call);

}  // namespace winnow

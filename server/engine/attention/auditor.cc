#include "server/engine/attention/auditor.h"

#include <cmath>

#include "kernels/cpu/primitives/simd.h"
#include "server/engine/requests/check.h"
#include "server/engine/sequences/attention.h"

namespace winnow {
namespace {

// An Attend that fails if its tokens may have been rewritten.
class AuditJob final : public Job {
 public:
  AuditJob(const Audit& audit, const Selection& selection, AttentionResult& result,
           const CallOptions& call)
      : audit_(audit),
        request_(audit.Request(selection)),
        attend_(AttendUnseen(request_, result, call)) {}

  absl::Status Start(State& state, Tenant& tenant, const Launch& launch) override {
    const auto sequence = tenant.handles.Find<SequenceState>(audit_.sequence);
    if (sequence == nullptr || sequence->truncation_serial != audit_.truncation_serial) {
      return absl::AbortedError("the sequence has changed");
    }
    return attend_->Start(state, tenant, launch);
  }
  bool Stage(Launch& launch) override { return attend_->Stage(launch); }
  void Finish(State& state, Tenant& tenant, Seconds compute) override {
    attend_->Finish(state, tenant, compute);
  }

 private:
  const Audit& audit_;
  const BatchRequest request_;
  std::unique_ptr<Job> attend_;
};

std::vector<float> Floats(const std::string& data, DType dtype) {
  std::vector<float> values(data.size() / SizeOf(dtype));
  cpu::Widen(reinterpret_cast<const std::byte*>(data.data()), static_cast<int>(values.size()),
             dtype, values.data());
  return values;
}

// The log of the mass that each head read. The lse of a step that samples is that of the whole
// context, so `repeat` is that step again, with the share of it that was read.
std::vector<float> MassRead(const Audit& audit, const AttentionResult& repeat) {
  if (!audit.sampled) return Floats(audit.lse, DType::kFloat32);
  std::vector<float> read = Floats(repeat.lse.bytes, DType::kFloat32);
  for (size_t i = 0; i < read.size(); ++i) read[i] += std::log(repeat.mass->as<float>()[i]);
  return read;
}

void ReportAudit(const Audit& audit, std::vector<float> kept, const AttentionResult& dense,
                 Observer& observer) {
  const std::vector<float> lse = Floats(dense.lse.bytes, DType::kFloat32);
  for (size_t i = 0; i < kept.size(); ++i) kept[i] = std::min(std::exp(kept[i] - lse[i]), 1.0F);

  const std::vector<float> sparse = Floats(audit.output, dense.output.dtype);
  const std::vector<float> exact = Floats(dense.output.bytes, dense.output.dtype);
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    difference += std::pow(double{sparse[i]} - exact[i], 2);
    size += std::pow(double{exact[i]}, 2);
  }
  // One NaN would spoil a histogram's sum for good.
  const double error = difference == 0 ? 0 : std::sqrt(difference / size);
  if (std::isfinite(error) && std::ranges::none_of(kept, [](float x) { return std::isnan(x); })) {
    observer.OnAudit(kept, error);
  } else {
    observer.OnAuditDropped();
  }
}

}  // namespace

void Auditor::Serve() {
  Observer& observer = *state_.options.observer;
  while (const std::optional<Audit> audit = state_.audits.Take()) {
    RequestMemory memory(state_.host_memory, audit->identity);
    const CallOptions call = {.identity = audit->identity, .memory = &memory};
    const auto run = [&](const Selection& selection, AttentionResult& result) {
      auto job = std::make_unique<AuditJob>(*audit, selection, result, call);
      return scheduler_.RunWhenIdle(std::move(job), {audit->sequence}, call).ok();
    };
    AttentionResult dense;
    AttentionResult repeat;
    if (run(kDense, dense) && (!audit->sampled || run(*audit->sampled, repeat))) {
      ReportAudit(*audit, MassRead(*audit, repeat), dense, observer);
    } else {
      observer.OnAuditDropped();
    }
  }
}

}  // namespace winnow

#include "front_end.h"

#include <deque>
#include <random>
#include <thread>

#include "winnow/spin.h"
#include "winnow/status_macros.h"

namespace winnow::load {
namespace {

using Seconds = std::chrono::duration<double>;

// Contexts grow by at most this many tokens.
constexpr int64_t kRewindAfter = 256;

double SecondsSince(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

}  // namespace

FrontEnd::FrontEnd(Client client, Cache cache, int64_t first_layer, const Plan& plan,
                   const Workload& workload)
    : client_(std::move(client)),
      cache_(std::move(cache)),
      first_layer_(first_layer),
      plan_(plan),
      workload_(workload) {}

absl::Status FrontEnd::Fill(Samples& samples) {
  WINNOW_ASSIGN_OR_RETURN(sequences_, cache_.CreateSequences(plan_.batch * plan_.in_flight));
  for (const Sequence& sequence : sequences_) {
    items_.push_back({sequence});
    for (int64_t layer = 0; layer < plan_.layers; ++layer) {
      WINNOW_RETURN_IF_ERROR(AppendContext(sequence, first_layer_ + layer, samples));
    }
  }
  return absl::OkStatus();
}

absl::Status FrontEnd::AppendContext(const Sequence& sequence, int64_t layer, Samples& samples) {
  for (int64_t left = plan_.context; left > 0; left -= Workload::kMostTokens) {
    const int64_t tokens = std::min(left, Workload::kMostTokens);
    const uint64_t seed = samples.appends.size();
    const Item item = {sequence, layer, tokens};
    const Clock::time_point start = Clock::now();
    WINNOW_RETURN_IF_ERROR(
        cache_.Append({&item, 1}, workload_.k(tokens, seed), workload_.v(tokens, seed)));
    samples.appends.push_back(SecondsSince(start) /
                              static_cast<double>(tokens * workload_.token_bytes()));
  }
  return absl::OkStatus();
}

absl::Status FrontEnd::KeepAppending(const std::stop_token& stop, Samples& samples) {
  WINNOW_ASSIGN_OR_RETURN(const Sequence sequence, cache_.CreateSequence());
  do {
    WINNOW_RETURN_IF_ERROR(AppendContext(sequence, first_layer_, samples));
    WINNOW_RETURN_IF_ERROR(sequence.Truncate(0));
  } while (!stop.stop_requested());
  return sequence.Release();
}

AttentionFuture FrontEnd::Step() {
  const int64_t step = steps_++;
  const auto items = std::span(items_).subspan(step % plan_.in_flight * plan_.batch, plan_.batch);
  for (Item& item : items) item.layer = first_layer_ + step / plan_.in_flight % plan_.layers;
  return cache_.StepAsync(items, workload_.q(plan_.batch, step), workload_.k(plan_.batch, step),
                          workload_.v(plan_.batch, step), plan_.options);
}

absl::Status FrontEnd::Rewind() {
  steps_ = 0;
  std::vector<Cut> cuts;
  cuts.reserve(sequences_.size());
  for (const Sequence& sequence : sequences_) cuts.push_back({sequence, plan_.context});
  return client_.Truncate(cuts);
}

absl::Status FrontEnd::Decode(Clock::time_point end, Samples& samples) {
  std::mt19937 random(first_layer_);
  std::exponential_distribution<double> pause(plan_.rate > 0 ? plan_.rate : 1);
  std::deque<std::pair<Clock::time_point, AttentionFuture>> flying;
  Clock::time_point due = Clock::now();
  while (true) {
    const Clock::time_point now = Clock::now();
    const bool grown = steps_ == kRewindAfter * plan_.layers * plan_.in_flight;
    const bool room = now < end && !grown && std::ssize(flying) < plan_.in_flight;
    if (plan_.rate == 0) due = now;
    if (room && due <= now) {
      flying.emplace_back(due, Step());
      if (plan_.rate > 0) due += duration_cast<Clock::duration>(Seconds(pause(random)));
    } else if (!flying.empty() && (!room || flying.front().second.Ready())) {
      const absl::StatusOr<AttentionResult> result = flying.front().second.Get();
      if (result.ok()) {
        samples.round_trips.push_back(SecondsSince(flying.front().first));
        samples.kernels.push_back(result->compute_seconds);
      } else if (absl::IsResourceExhausted(result.status())) {
        ++samples.refused;
      } else {
        return result.status();
      }
      flying.pop_front();
    } else if (room) {
      if (flying.empty()) std::this_thread::sleep_until(std::min(due - kSpin, end));
      std::this_thread::yield();
    } else if (now < end) {
      WINNOW_RETURN_IF_ERROR(Rewind());
    } else {
      return absl::OkStatus();
    }
  }
}

}  // namespace winnow::load

// winnow-load
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <future>
#include <iostream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "report.h"
#include "winnow/flags.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

ABSL_FLAG(std::string, address, "127.0.0.1:50051", "The server: HOST:PORT or unix:PATH.");
ABSL_FLAG(bool, shared_memory, false, "Call through shared memory.");
ABSL_FLAG(std::vector<std::string>, clients, {"1"},
          "The numbers of clients to try, such as 1,4,16.");
ABSL_FLAG(int, batch, 1, "Sequences in a step.");
ABSL_FLAG(int, in_flight, 1, "Steps that a client keeps in flight, each with a batch of its own.");
ABSL_FLAG(winnow::Count, context, {32 << 10}, "Tokens in each sequence, such as 128K.");
ABSL_FLAG(int, layers, 1, "Layers that a client fills and goes through. No two start at the same.");
ABSL_FLAG(double, rate, 0, "A client's steps per second, at random times. 0 is a closed loop.");
ABSL_FLAG(bool, appender, false, "Meanwhile, one more client appends context after context.");
ABSL_FLAG(winnow::TimeSpan, duration, {5}, "Of each measurement. A tenth as much warms up first.");
ABSL_FLAG(int, q_heads, 32, "Query heads.");
ABSL_FLAG(int, kv_heads, 8, "KV heads.");
ABSL_FLAG(int, head_dim, 128, "Channels of a key.");
ABSL_FLAG(int, latent_dim, 0, "MLA: the key's channels that are also its value. 0 for none.");
ABSL_FLAG(winnow::Count, budget, {2048}, "Tokens that a query reads. 0 is dense.");
ABSL_FLAG(bool, json, false, "Print JSON in place of a table.");

namespace winnow::load {
namespace {

absl::Status Check(const char* flag, double value, double least, double most) {
  if (least <= value && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("--%s is %.9g, and must be from %.9g to %.9g", flag, value, least, most));
}

absl::StatusOr<std::vector<int>> ReadSweep() {
  std::vector<int> sweep;
  for (const std::string& text : absl::GetFlag(FLAGS_clients)) {
    if (!absl::SimpleAtoi(text, &sweep.emplace_back())) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "--clients has \"%s\", and must have whole numbers", absl::CEscape(text)));
    }
    WINNOW_RETURN_IF_ERROR(Check("clients", sweep.back(), 1, 512));
  }
  if (sweep.empty()) return absl::InvalidArgumentError("--clients is empty, and needs a number");
  return sweep;
}

// The server checks the cache's shape and the budget.
absl::StatusOr<Plan> ReadPlan() {
  const int64_t budget = absl::GetFlag(FLAGS_budget).value;
  Plan plan = {.batch = absl::GetFlag(FLAGS_batch),
               .context = absl::GetFlag(FLAGS_context).value,
               .layers = absl::GetFlag(FLAGS_layers),
               .in_flight = absl::GetFlag(FLAGS_in_flight),
               .rate = absl::GetFlag(FLAGS_rate),
               .options = {.selection = budget == 0 ? kDense : Selection{.budget = budget}}};
  if (absl::GetFlag(FLAGS_latent_dim) > 0) {
    plan.options.scale = 1 / std::sqrt(absl::GetFlag(FLAGS_head_dim));
  }
  WINNOW_RETURN_IF_ERROR(Check("batch", plan.batch, 1, 4096));
  WINNOW_RETURN_IF_ERROR(Check("context", plan.context, 1, 1 << 25));
  WINNOW_RETURN_IF_ERROR(Check("layers", plan.layers, 1, 256));
  WINNOW_RETURN_IF_ERROR(Check("in_flight", plan.in_flight, 1, 64));
  WINNOW_RETURN_IF_ERROR(Check("rate", plan.rate, 0, 1e7));
  WINNOW_RETURN_IF_ERROR(Check("duration", absl::GetFlag(FLAGS_duration).seconds, 1e-3, 86400));
  WINNOW_RETURN_IF_ERROR(Check("q_heads", absl::GetFlag(FLAGS_q_heads), 1, 1024));
  return plan;
}

absl::StatusOr<Client> Connect(const Plan& plan) {
  return Client::Connect(
      absl::GetFlag(FLAGS_address),
      {.shared_memory = absl::GetFlag(FLAGS_shared_memory), .max_in_flight = plan.in_flight});
}

// Adds the samples of the front-ends, which run side by side.
absl::Status Decode(std::deque<FrontEnd>& front_ends, double seconds, Samples& total) {
  const auto end =
      Clock::now() + duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  std::vector<std::future<absl::StatusOr<Samples>>> runs;
  runs.reserve(front_ends.size());
  for (FrontEnd& front_end : front_ends) {
    runs.push_back(std::async(std::launch::async, [&]() -> absl::StatusOr<Samples> {
      Samples samples;
      WINNOW_RETURN_IF_ERROR(front_end.Decode(end, samples));
      return samples;
    }));
  }
  for (auto& run : runs) {
    WINNOW_ASSIGN_OR_RETURN(const Samples samples, run.get());
    std::ranges::copy(samples.round_trips, std::back_inserter(total.round_trips));
    std::ranges::copy(samples.kernels, std::back_inserter(total.kernels));
    total.refused += samples.refused;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Measurement>> Sweep() {
  WINNOW_ASSIGN_OR_RETURN(std::vector<int> counts, ReadSweep());
  WINNOW_ASSIGN_OR_RETURN(const Plan plan, ReadPlan());
  std::ranges::sort(counts);
  CacheSpec spec = {.layers = counts.back() + plan.layers - 1,
                    .kv_heads = absl::GetFlag(FLAGS_kv_heads),
                    .head_dim = absl::GetFlag(FLAGS_head_dim),
                    .value_in_key = absl::GetFlag(FLAGS_latent_dim) != 0};
  if (spec.value_in_key) spec.value_dim = absl::GetFlag(FLAGS_latent_dim);

  WINNOW_ASSIGN_OR_RETURN(const Client owner, Client::Connect(absl::GetFlag(FLAGS_address)));
  WINNOW_ASSIGN_OR_RETURN(const Cache cache, owner.DeclareCache("load-" + RandomHex(8), spec));
  const absl::Cleanup remove = [&] { owner.DeleteCache(cache.name(), true).IgnoreError(); };
  const int64_t q_heads = absl::GetFlag(FLAGS_q_heads);
  const Workload workload(cache.spec(), q_heads,
                          std::max(std::min(plan.context, Workload::kMostTokens),
                                   plan.batch * (q_heads / spec.kv_heads + 1)));
  const auto add = [&](std::deque<FrontEnd>& front_ends) -> absl::Status {
    WINNOW_ASSIGN_OR_RETURN(const Client client, Connect(plan));
    WINNOW_ASSIGN_OR_RETURN(const Cache own, client.OpenCache(cache.name()));
    front_ends.emplace_back(client, own, std::ssize(front_ends), plan, workload);
    return absl::OkStatus();
  };

  std::deque<FrontEnd> decoders;
  std::deque<FrontEnd> appenders;
  if (absl::GetFlag(FLAGS_appender)) WINNOW_RETURN_IF_ERROR(add(appenders));
  std::vector<Measurement> sweep;
  Samples filling;
  for (const int clients : counts) {
    while (std::ssize(decoders) < clients) {
      WINNOW_RETURN_IF_ERROR(add(decoders));
      WINNOW_RETURN_IF_ERROR(decoders.back().Fill(filling));
    }
    const double seconds = absl::GetFlag(FLAGS_duration).seconds;
    Samples warming;
    WINNOW_RETURN_IF_ERROR(Decode(decoders, seconds / 10, warming));

    Samples samples = {.appends = filling.appends};
    absl::Status appended;
    std::jthread appending([&](const std::stop_token& stop) {
      if (appenders.empty()) return;
      samples.appends.clear();
      appended = appenders.front().KeepAppending(stop, samples);
    });
    const Clock::time_point start = Clock::now();
    WINNOW_RETURN_IF_ERROR(Decode(decoders, seconds, samples));
    const std::chrono::duration<double> taken = Clock::now() - start;
    appending = {};
    WINNOW_RETURN_IF_ERROR(appended);
    sweep.push_back({clients, plan.batch, taken.count(), std::move(samples)});
  }
  return sweep;
}

}  // namespace
}  // namespace winnow::load

int main(int argc, char** argv) {
  winnow::ParseFlags(argc, argv, "winnow-load", "Loads a Winnow server with decode steps.");
  const auto sweep = winnow::load::Sweep();
  if (!sweep.ok()) {
    std::cerr << "winnow-load: " << sweep.status().message() << '\n';
    return EXIT_FAILURE;
  }
  std::cout << (absl::GetFlag(FLAGS_json) ? winnow::load::Json : winnow::load::Table)(*sweep);
  return EXIT_SUCCESS;
}

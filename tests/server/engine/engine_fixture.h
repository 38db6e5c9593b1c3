#pragma once

#include <gtest/gtest.h>

#include "server/messages/execute.h"
#include "winnow/status_macros.h"
#include "winnow/v1/admin.pb.h"
#include "winnow/v1/cache.pb.h"

namespace winnow {

// The engine as a library, with one cache, no transport and a clock that the test moves.
class EngineTest : public testing::Test {
 protected:
  explicit EngineTest(std::unique_ptr<Backend> backend = CreateCpuBackend())
      : engine_(*Engine::Create(std::move(backend), {.memory_bytes = 64 << 20,
                                                     .max_queue_bytes = 1 << 20,
                                                     .lease = Seconds(60),
                                                     .launch_timeout = Seconds(1e9),
                                                     .audit_rate = 1,
                                                     .now = [this] { return now_.load(); }})) {}

  void SetUp() override {
    v1::CreateCacheRequest request;
    request.set_name("c");
    v1::CacheSpec& spec = *request.mutable_spec();
    spec.set_layers(1);
    spec.set_kv_heads(1);
    spec.set_head_dim(8);
    spec.set_dtype(v1::D_TYPE_FLOAT32);
    v1::CreateCacheResponse response;
    ASSERT_TRUE(Execute(request, response).ok());
  }

  absl::Status Execute(const google::protobuf::Message& request,
                       google::protobuf::Message& response, CallOptions call = {}) {
    RequestMemory memory(engine_->host_memory(), call.identity);
    call.memory = &memory;
    return messages::Execute(*engine_, request, response, call);
  }

  std::string Create(std::optional<double> lease_seconds = {}) {
    v1::CreateSequencesRequest request;
    request.set_cache("c");
    request.set_count(1);
    if (lease_seconds) request.set_lease_seconds(*lease_seconds);
    v1::CreateSequencesResponse response;
    EXPECT_TRUE(Execute(request, response).ok());
    return response.sequences(0).handle();
  }

  absl::Status Use(const std::string& handle) {
    v1::ReadSequenceRequest request;
    request.set_sequence(handle);
    v1::ReadSequenceResponse response;
    return Execute(request, response);
  }

  // Tokens of 8 channels, all equal to `value`.
  static std::string Rows(int64_t tokens, float value) {
    const std::vector<float> numbers(8 * tokens, value);
    return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(float)};
  }

  // Without data.
  static v1::AppendRequest Append(const std::string& handle, int position, int tokens, int serial) {
    v1::AppendRequest request;
    request.set_cache("c");
    v1::Item& item = *request.add_items();
    item.set_sequence(handle);
    item.set_tokens(tokens);
    item.set_position(position);
    item.set_serial(serial);
    request.mutable_k()->set_dtype(v1::D_TYPE_FLOAT32);
    for (const int size : {tokens, 1, 8}) request.mutable_k()->add_shape(size);
    *request.mutable_v() = request.k();
    return request;
  }

  absl::Status AppendWhole(v1::AppendRequest request, float value, const CallOptions& call = {}) {
    request.mutable_k()->set_data(Rows(request.k().shape(0), value));
    *request.mutable_v() = request.k();
    v1::AppendResponse response;
    return Execute(request, response, call);
  }

  // The nth part's numbers are all n. `between` runs before each but the first.
  absl::Status AppendParts(const v1::AppendRequest& request, const std::vector<int>& sizes,
                           const std::function<absl::Status()>& between = absl::OkStatus) {
    size_t sent = 0;
    v1::Part part;
    std::vector<float> region(4096);
    const auto next = [&]() -> absl::StatusOr<const v1::Part*> {
      if (sent == sizes.size()) return nullptr;
      if (sent > 0) WINNOW_RETURN_IF_ERROR(between());
      part.set_tokens(sizes[sent++]);
      std::ranges::fill(region, static_cast<float>(sent));
      return &part;
    };
    RequestMemory memory(engine_->host_memory(), {});
    return messages::ExecuteInParts(
        *engine_, request, next,
        {.region = {std::as_writable_bytes(std::span(region)), nullptr, 4 * region.size()},
         .memory = &memory});
  }

  std::string Keys(const std::string& handle) {
    v1::ReadSequenceRequest request;
    request.set_sequence(handle);
    v1::ReadSequenceResponse response;
    EXPECT_TRUE(Execute(request, response).ok());
    return response.k().data();
  }

  int64_t PagesInUse() {
    v1::GetStatusResponse response;
    EXPECT_TRUE(Execute(v1::GetStatusRequest(), response).ok());
    return response.pages_in_use();
  }

  int64_t ExpiredAfter(std::chrono::seconds time) {
    now_ = now_.load() + time;
    return engine_->ExpireLeases();
  }

  std::atomic<Clock::time_point> now_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace winnow

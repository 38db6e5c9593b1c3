// A server's lanes, as seen by a client that does not follow the rules.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "server/lane/server.h"
#include "winnow/lane_end.h"

namespace winnow {
namespace {

using testing::HasSubstr;

constexpr int64_t kRegionBytes = 4 << 20;

// Of one token and one head, without data.
v1::Tensor OneRow(v1::DType dtype, int width) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  for (const int size : {1, 1, width}) tensor.add_shape(size);
  return tensor;
}

struct Lane {
  v1::SessionResponse Call(const v1::SessionRequest& request) const {
    v1::SessionResponse response;
    EXPECT_TRUE(end->Send(request, nullptr).ok());
    EXPECT_TRUE(end->Receive(response, kRegionBytes, nullptr).ok());
    return response;
  }
  lane::Header& header() const {
    return *reinterpret_cast<lane::Header*>(end->region().data() - lane::kRegionOffset);
  }

  wire::Descriptor socket;
  wire::Note answer;
  std::unique_ptr<wire::LaneEnd> end;
};

class LaneTest : public testing::Test, public Observer {
 protected:
  void OnLanes(int open) override { open_ = open; }

  Lane Present(const std::string& ticket) {
    Lane lane = {*wire::ConnectTo(server_->socket())};
    wire::SendNote(lane.socket.get(), ticket);
    lane.answer = wire::ReceiveNote(lane.socket.get());
    if (const int memory = lane.answer.file.get(); memory >= 0) {
      lane.end = *wire::LaneEnd::Map(wire::LaneEnd::Side::kClient, lane.socket.get(), memory);
    }
    return lane;
  }
  Lane Open() { return Present(*server_->IssueTicket({})); }

  void AwaitOpen(int count) const {
    while (open_ != count) std::this_thread::yield();
  }

  // A first step of a new sequence, whose q, k, v and output are 32 bytes each.
  static v1::SessionRequest FirstStep(const Lane& lane) {
    v1::SessionRequest request;
    request.mutable_create_cache()->set_name("c");
    v1::CacheSpec& spec = *request.mutable_create_cache()->mutable_spec();
    spec.set_layers(1);
    spec.set_kv_heads(1);
    spec.set_head_dim(8);
    spec.set_dtype(v1::D_TYPE_FLOAT32);
    lane.Call(request);
    request.mutable_create_sequences()->set_cache("c");
    request.mutable_create_sequences()->set_count(1);
    const std::string handle = lane.Call(request).create_sequences().sequences(0).handle();

    v1::StepRequest& step = *request.mutable_step();
    step.set_cache("c");
    v1::Item& item = *step.add_items();
    item.set_sequence(handle);
    item.set_tokens(1);
    item.set_serial(1);
    for (int i = 0; v1::Tensor* tensor : {step.mutable_q(), step.mutable_k(), step.mutable_v()}) {
      *tensor = OneRow(v1::D_TYPE_FLOAT32, 8);
      tensor->set_offset(32 * i++);
    }
    request.set_output_offset(96);
    return request;
  }

  std::atomic<int> open_ = 0;
  std::atomic<Clock::time_point> now_;
  std::unique_ptr<Engine> engine_ = *Engine::Create(
      CreateCpuBackend(),
      {.memory_bytes = 64 << 20, .now = [this] { return now_.load(); }, .observer = this});
  std::unique_ptr<LaneServer> server_ =
      *LaneServer::Start(*engine_, {.region_bytes = kRegionBytes, .max_lanes = 2});
};

TEST_F(LaneTest, ATicketWorksOnceAndNotForLong) {
  const std::string ticket = *server_->IssueTicket({});
  const std::string late = *server_->IssueTicket({});
  EXPECT_NE(Present(ticket).end, nullptr);
  now_ = now_.load() + std::chrono::seconds(11);
  for (const std::string& refused : {ticket, late, std::string("guess")}) {
    const Lane lane = Present(refused);
    EXPECT_EQ(lane.end, nullptr);
    EXPECT_EQ(lane.answer.text, "the ticket is unknown, used or expired");
  }
}

TEST_F(LaneTest, APlaceReturnsWhenItsClientGoes) {
  const Lane kept = Open();
  {
    const Lane dropped = Open();
    EXPECT_TRUE(absl::IsResourceExhausted(server_->IssueTicket({}).status()));
  }
  AwaitOpen(1);
  EXPECT_NE(Open().end, nullptr);
}

TEST_F(LaneTest, TheMemoryCannotBeResized) {
  const Lane lane = Open();
  EXPECT_NE(ftruncate(lane.answer.file.get(), 0), 0);
  EXPECT_NE(ftruncate(lane.answer.file.get(), 2 * kRegionBytes), 0);
  EXPECT_EQ(lane.end->region().size(), kRegionBytes);
}

TEST_F(LaneTest, AStepReadsAndWritesTheRegion) {
  const Lane lane = Open();
  auto* numbers = reinterpret_cast<float*>(lane.end->region().data());
  std::fill_n(numbers + 16, 8, 7);
  EXPECT_EQ(lane.Call(FirstStep(lane)).step().result().output().offset(), 96);
  EXPECT_THAT(std::vector(numbers + 24, numbers + 33),
              testing::ElementsAre(7, 7, 7, 7, 7, 7, 7, 7, 0));
}

TEST_F(LaneTest, OffsetsMustLieInTheRegion) {
  const Lane lane = Open();
  const v1::SessionRequest good = FirstStep(lane);
  for (const uint64_t offset : {uint64_t{8}, uint64_t{kRegionBytes - 16}, -uint64_t{16}}) {
    v1::SessionRequest bad = good;
    bad.mutable_step()->mutable_v()->set_offset(offset);
    EXPECT_THAT(lane.Call(bad).error().message(), HasSubstr("v has 32 bytes at offset"));
    bad = good;
    bad.set_output_offset(offset);
    EXPECT_THAT(lane.Call(bad).error().message(), HasSubstr("output has 32 bytes at offset"));
  }
  v1::SessionRequest indices = good;
  v1::Tensor& blocks = *indices.mutable_step()->mutable_options()->mutable_blocks();
  blocks = OneRow(v1::D_TYPE_INT32, 4);
  blocks.set_offset(0);
  EXPECT_EQ(lane.Call(indices).error().message(),
            "blocks has an offset, and must have data instead");
  EXPECT_TRUE(lane.Call(good).has_step());
}

TEST_F(LaneTest, AScribblerHarmsOnlyItself) {
  const Lane honest = Open();
  std::mt19937_64 random(1);
  for (int round = 0; round < 40; ++round) {
    {
      const Lane lane = Open();
      const v1::SessionRequest step = FirstStep(lane);
      EXPECT_TRUE(lane.end->Send(step, nullptr).ok());
      lane::Header& header = lane.header();
      for (char& byte : std::span(header.requests.ring).first(1024)) {
        if (random() % 8 == 0) byte = static_cast<char>(random());
      }
      header.replies.read.value = random() >> random() % 64;
      header.requests.written.value = random() >> random() % 64;
      std::ranges::fill(lane.end->region().first(128), std::byte{0xFF});
    }
    EXPECT_TRUE(honest.Call(FirstStep(honest)).has_step());
    AwaitOpen(1);
  }
}

TEST_F(LaneTest, ASleepingClientHearsOfTheServersEnd) {
  const Lane lane = Open();
  v1::SessionResponse response;
  const auto stop = [&] {
    server_.reset();
    return absl::OkStatus();
  };
  EXPECT_TRUE(absl::IsUnavailable(lane.end->Receive(response, kRegionBytes, stop)));
}

}  // namespace
}  // namespace winnow

// What of the library only C++ can reach. tests/kernels has the rest.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "kernels/paged/impl.h"

namespace winnow::paged {
namespace {

using testing::HasSubstr;

constexpr PageSpec kSpec = {.kv_heads = 1, .head_dim = 8, .dtype = DType::kFloat32};

class PagedTest : public testing::Test {
 protected:
  Array Memory(DType dtype, const Array::Sizes& shape) {
    int64_t bytes = SizeOf(dtype);
    for (const int64_t size : shape) bytes *= size;
    return {.data = memory_.emplace_back(bytes).data(), .dtype = dtype, .shape = shape};
  }
  Array Bytes(int64_t count) { return Memory(DType::kUInt8, {count}); }
  Pages NewPages(int count) {
    return *Pages::Allocate(kSpec, count, Bytes(*Pages::Bytes(kSpec, count)), std::nullopt);
  }

 private:
  std::vector<std::vector<std::byte>> memory_;
};

TEST_F(PagedTest, MemoryThatIsTooSmallOrMisalignedIsRefused) {
  const int64_t bytes = *Pages::Bytes(kSpec, 2);
  EXPECT_EQ(bytes, 2 * (64 * 64 + *Pages::SketchBytes(kSpec)));
  EXPECT_THAT(Pages::Allocate(kSpec, 2, Bytes(bytes - 1), std::nullopt).status().ToString(),
              HasSubstr("memory has 8927 bytes, and must have at least 8928"));
  Array shifted = Bytes(2 * bytes);
  shifted.data = static_cast<char*>(shifted.data) + 8;
  EXPECT_THAT(Pages::Allocate(kSpec, 2, shifted, std::nullopt).status().ToString(),
              HasSubstr("aligned to 16"));

  const Pages pages = NewPages(2);
  const PlanOptions options = {.sequences = 1, .most_pages = 2, .q_heads = 1};
  EXPECT_FALSE(Plan::Create(pages, options, Bytes(Plan::Bytes(options) - 1)).ok());
  const Plan plan = *Plan::Create(pages, options, Bytes(Plan::Bytes(options)));
  const Array q = Memory(DType::kFloat32, {1, 1, 8});
  EXPECT_THAT(Attend(plan, pages, {q, q, Bytes(plan.WorkspaceBytes(1) - 1)}).ToString(),
              HasSubstr("workspace has"));
}

TEST_F(PagedTest, APlanServesOnlyPagesOfItsShapeAndDevice) {
  const PlanOptions options = {.sequences = 1, .most_pages = 2, .q_heads = 1};
  const Plan plan = *Plan::Create(NewPages(4), options, Bytes(Plan::Bytes(options)));
  Array k = Memory(DType::kFloat32, {1, 1, 8});
  EXPECT_THAT(Append(plan, NewPages(3), {k, k}).ToString(), HasSubstr("pages has 3 pages on cpu"));
  k.device = 1;
  EXPECT_THAT(Append(plan, NewPages(4), {k, k}).ToString(),
              HasSubstr("k is on cuda:1, and must be on cpu"));
}

TEST(PagePoolTest, FindsThePageOfEveryPosition) {
  for (int tokens = 64; tokens <= 1 << 16; tokens += 64) {
    const PagePool pool = {{.page_tokens = tokens}};
    // An estimate that is too high shows at a page's end, and first in the last page.
    for (const int page : {1, kMaxTokens / tokens}) {
      ASSERT_EQ(pool.TableIndex(page * tokens - 1), page - 1);
      ASSERT_EQ(pool.TableIndex(page * tokens), page);
    }
  }
}

// Grids and memory come from the bounds, so work beyond them would be lost or would overrun.
TEST_F(PagedTest, NoBatchHasMoreWorkThanItsShapesAllow) {
  std::mt19937 random(0);
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  const Pages pages = NewPages(1);
  for (int trial = 0; trial < 3000; ++trial) {
    SCOPED_TRACE(trial);
    const int count = between(1, 1 << between(0, 6));
    const int width = between(1, 1 << between(0, 10));
    const int longest_run = 1 << between(0, 10);
    const int heads_per_kv = between(1, 1 << between(0, 7));
    PlanOptions options = {count, width, heads_per_kv, {.budget = between(111, 3000)}};
    if (trial % 5 == 0) options.selection = {.ratio = between(1, 10) / 10.0};
    const bool samples = between(0, 1) == 0;
    options.selection.method = samples ? Selection::Method::kSample : Selection::Method::kBlocks;
    if (trial % 3 == 0) options.window = between(1, 5000);
    if (trial % 7 < 4) options.max_query_tokens = longest_run;
    options.has_prompts = trial % 2 == 0;
    const Plan created = *Plan::Create(pages, options, Bytes(Plan::Bytes(options)));
    Plan::Impl plan = created.impl();
    // As on a GPU.
    plan.batch.planner.tiling = {.heads_per_kv = heads_per_kv,
                                 .kernels = {{{8, between(0, 500)}, {128, between(0, 260)}}},
                                 .narrow_columns = trial % 11 == 0 ? 1 << 30 : 8,
                                 .least_slots = 128,
                                 .bundle_tokens = between(1, 8)};

    const std::vector<int> table(width);
    std::vector<int> lengths;
    std::vector<int> starts = {0};
    std::vector<uint8_t> prompts;
    for (int i = 0; i < count; ++i) {
      lengths.push_back(between(0, 1) == 0 ? 64 * width : between(0, 64 * width));
      starts.push_back(starts.back() + between(0, std::min(longest_run, lengths.back())));
      prompts.push_back(between(0, 1));
    }
    EngineBatch batch = plan.batch;
    batch.table = table.data();
    batch.lengths = lengths.data();
    batch.query_starts = starts.data();
    batch.prompts = options.has_prompts ? prompts.data() : nullptr;
    ASSERT_TRUE(CpuKernels().Plan(batch, nullptr).ok());

    const Work& work = *batch.plan.work;
    const Bounds bounds = plan.BoundsFor(starts.back());
    ASSERT_EQ(work.rows, starts.back());
    for (const auto kind :
         {&Work::scored, &Work::pieces, &Work::units, &Work::merged, &Work::partials}) {
      ASSERT_LE(work.*kind, bounds.work.*kind);
    }
    ASSERT_LE(work.tasks[kNarrow], bounds.work.tasks[kNarrow]);
    ASSERT_LE(work.tasks[kWide], bounds.work.tasks[kWide]);
    ASSERT_LE(work.spans, bounds.work.spans);
    const Geometry& g = batch.planner.geometry;
    for (const QueryRun& run : std::span(batch.plan.runs, 2 * count)) {
      for (int nth = 0; run.scored() && nth < run.tokens; ++nth) {
        const Pick pick = run.selector.PickFor(g, run.View(nth));
        ASSERT_LE(run.Spans(g).size(), bounds.most_spans);
        ASSERT_LE(samples ? 0 : pick.entries.size(), bounds.most_blocks);
        ASSERT_LE(pick.stripes, bounds.most_stripes);
        ASSERT_LE(pick.count, created.ListWidth(Listing::kNone));
      }
    }
  }
}

}  // namespace
}  // namespace winnow::paged

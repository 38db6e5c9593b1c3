// Plays the device's part by hand: each token is one integer, written through the page tables.
#include "server/cache/layer.h"

#include <gtest/gtest.h>

#include <cstring>
#include <list>
#include <random>

namespace winnow {
namespace {

struct Modelled {
  Layer layer;
  std::vector<int> tokens;
};

class LayerTest : public testing::TestWithParam<int> {
 protected:
  // False, and nothing changed, if the pool is full.
  bool Append(Modelled& sequence, int count) {
    Layer& layer = sequence.layer;
    auto reservation = layer.Reserve(layout_, accounts_, spares_, count);
    if (!reservation.ok()) return false;
    PendingChanges changes;
    layer.Commit(*std::move(reservation), changes);
    // A device does them in any order.
    for (const auto& [table, indices] : changes.entries) {
      for (int i = indices.begin; i < indices.end; ++i) table->array()[i] = (*table)[i].number();
    }
    for (const auto& [from, to, bytes] : changes.copies) std::memcpy(to, from.address(), bytes);
    // A step may score the units that were there before it has represented its own.
    if (const int last = (layer.length() - count) / 16 * 16 - 1; last >= layer.first_stored()) {
      EXPECT_EQ(*Summary(layer, last), sequence.tokens[last]);
    }
    for (int token = layer.length() - count; token < layer.length(); ++token) {
      *Key(layer, token) = sequence.tokens.emplace_back(++written_);
      if (token % 16 == 15) *Summary(layer, token) = written_;
    }
    layer.Slide(layout_, layer.length());
    return true;
  }

  void Truncate(Modelled& sequence, int length) {
    if (length < sequence.layer.ShortestTruncation(layout_)) length = 0;
    sequence.layer.Truncate(layout_, length, spares_);
    sequence.tokens.resize(length);
  }

  void Check(const Modelled& sequence) const {
    const Layer& layer = sequence.layer;
    ASSERT_EQ(layer.length(), sequence.tokens.size());
    ASSERT_LE(layer.first_stored(), layout_.View(layer.length()).begin);
    for (int token = layer.first_stored(); token < layer.length(); ++token) {
      ASSERT_EQ(*Key(layer, token), sequence.tokens[token]);
      if (token % 16 == 15) {
        ASSERT_EQ(*Summary(layer, token), sequence.tokens[token]);
      }
    }
  }

  static PageTables Tables(const Layer& layer) {
    return {layer.kv().array(), layer.representations().array()};
  }
  int* Key(const Layer& layer, int token) const {
    return reinterpret_cast<int*>(pool_.Token(Tables(layer), 0, token).key.data);
  }
  int* Summary(const Layer& layer, int token) const {
    return reinterpret_cast<int*>(pool_.Unit(Tables(layer), 0, token / 16));
  }

  const Layout layout_ = {.geometry = {.representation = Representation::kMean,
                                       .kv_heads = 1,
                                       .head_dim = 8,
                                       .value_dim = 8,
                                       .block_size = 16,
                                       .page_tokens = 64},
                          .layers = 1,
                          .window = GetParam(),
                          .rollback = GetParam() > 0 ? 100 : 0};
  std::vector<std::byte> memory_ = std::vector<std::byte>(1 << 19);
  Arena arena_{memory_};
  Memory accounts_{{arena_, "memory"}, {arena_, "host_memory"}};
  const PagePool pool_ = layout_.PoolIn(accounts_);
  ReservedPages spares_;
  int written_ = 0;
};

TEST_P(LayerTest, RandomOperationsMatchATrivialModelAndLeaveNoPage) {
  std::mt19937 random(GetParam());
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  std::list<Modelled> live(1);
  int refusals = 0;
  for (int step = 0; step < 4000; ++step) {
    const auto chosen = std::next(live.begin(), below(live.size()));
    const int operation = below(10);
    if (operation < 5) {
      refusals += Append(*chosen, below(operation == 0 ? 9000 : 40)) ? 0 : 1;
    } else if (operation < 7 && live.size() < 12) {
      live.push_back(*chosen);
    } else if (operation < 9) {
      const int length = chosen->layer.length();
      Truncate(*chosen, length - below(1 + std::min(length, operation == 8 ? 50 : length)));
    } else if (live.size() > 1) {
      live.erase(chosen);
    }
    ASSERT_NO_FATAL_FAILURE(Check(*std::next(live.begin(), below(live.size()))));
  }
  EXPECT_GT(refusals, 0) << "the pool should have been full at times";
  live.clear();
  EXPECT_EQ(arena_.pages_in_use(), 0);
  EXPECT_EQ(arena_.free_bytes(), arena_.total_bytes());
}

INSTANTIATE_TEST_SUITE_P(Window, LayerTest, testing::Values(0, 700));

}  // namespace
}  // namespace winnow

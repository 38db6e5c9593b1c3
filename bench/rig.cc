// Gives the CUDA back end the launches that a server would, on tensors that are already on the GPU.
// That allows shuffled pages, a cold cache before each step, and a profile of its stages.
//
// rig.py calls this through ctypes. Times are the back end's own, as in a result's compute_seconds.
#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "bench/device.h"
#include "server/engine/selector.h"

namespace winnow {
namespace {

// A table of pages, which lie in random order.
struct Pages {
  Pages(int count, int64_t bytes)
      : memory(OrDie(TheDevice().backend().Allocate(count * bytes))),
        table_memory(OrDie(TheDevice().backend().Allocate(count * sizeof(Address)))) {
    for (int i = 0; i < count; ++i) addresses.push_back(memory.get() + i * bytes);
    std::ranges::shuffle(addresses, std::mt19937(count));
  }
  Address* table() const { return reinterpret_cast<Address*>(table_memory.get()); }

  Buffer memory;
  Buffer table_memory;
  std::vector<Address> addresses;
};

// The next two are mirrored in rig.py.

// Some tokens of one sequence.
struct Item {
  Address k;  // The whole sequence's: [tokens, kv_heads, dim].
  Address v;
  int first_span;  // Where its pages begin in the layer's tables.
  int begin;
  int end;
};

// A query for each token of each item.
struct Attention {
  Address q;
  Address output;
  int* blocks;  // [tokens, kv_heads, blocks that are read]
  int q_heads;
  float scale;
  float mass;
  bool dense;
};

// One layer of a cache.
class Layer {
 public:
  Layer(const Geometry& g, int spans)
      : g_(g),
        kv_(spans * (kSpanTokens / g.block_size), g.page_bytes()),
        representations_(spans, RoundUp(g.representation_page_bytes(), 256)) {}

  double Run(std::span<const Item> items, bool append, const Attention* attention) {
    std::vector<TokenRun> appends;
    std::vector<Unit> units;
    std::vector<Query> queries;
    for (const Item& item : items) {
      if (append) AddTokens(item, appends);
      for (int unit = item.begin / g_.unit_tokens(); unit < item.end / g_.unit_tokens(); ++unit) {
        const int span = item.first_span + unit / g_.span_units();
        units.push_back({kv_.table() + FirstBlock(item), representations_.addresses[span],
                         representations_.table() + span, unit});
      }
      for (int token = item.begin; attention != nullptr && token < item.end; ++token) {
        queries.push_back(MakeQuery(item, token, *attention, std::ssize(queries)));
      }
    }
    return TheDevice().TimeCold(StepParams{.geometry = g_,
                                           .q_heads = attention == nullptr ? 0 : attention->q_heads,
                                           .appends = appends,
                                           .units = units,
                                           .queries = queries});
  }

 private:
  int FirstBlock(const Item& item) const { return item.first_span * (kSpanTokens / g_.block_size); }

  void AddTokens(const Item& item, std::vector<TokenRun>& appends) const {
    for (int token = item.begin; token < item.end; token = appends.back().tokens.end) {
      const int block = FirstBlock(item) + token / g_.block_size;
      const int64_t row = int64_t{token} * g_.kv_heads;
      appends.push_back({kv_.addresses[block], kv_.table() + block, item.k + row * g_.key_bytes(),
                         item.v + row * g_.separate_value_bytes(),
                         g_.FirstRun({token, item.end}, g_.block_size)});
    }
  }

  Query MakeQuery(const Item& item, int token, const Attention& attention, int64_t row) const {
    Device& device = TheDevice();
    const int64_t q_heads = attention.q_heads;
    const int64_t kv_heads = g_.kv_heads;
    Query query = {.q = attention.q + row * q_heads * g_.key_bytes(),
                   .output = attention.output + row * q_heads * g_.value_bytes(),
                   .lse = device.Scratch<float>(q_heads),
                   .pages = kv_.table() + FirstBlock(item),
                   .representation_pages = representations_.table() + item.first_span,
                   .scale = attention.scale,
                   .view = {0, token + 1},
                   .item = item.first_span};
    v1::Selection selection;
    if (attention.dense) selection.set_dense(true);
    const Pick pick = OrDie(Selector::Create(selection, g_)).PickFor(query.view);
    if (pick.exact()) return query;

    query.list = {attention.blocks + row * kv_heads * pick.count,
                  device.Scratch<Address>(kv_heads * pick.count), pick.count, g_.block_size};
    Scoring& scoring = query.scoring = {.blocks = pick.blocks, .candidates = pick.candidates};
    scoring.scores = device.Scratch<float>(kv_heads * pick.blocks.size());
    scoring.masses = device.Scratch<float>(q_heads * scoring.padded_blocks());
    scoring.notes = device.Scratch(scoring.notes_bytes(kv_heads, q_heads / kv_heads));
    if (attention.mass > 0) {
      query.weighing = {device.Scratch<float>(q_heads), attention.mass,
                        device.Scratch<int>(kv_heads)};
    }
    return query;
  }

  Geometry g_;
  Pages kv_;
  Pages representations_;
};

}  // namespace
}  // namespace winnow

extern "C" {

void* CreateLayer(int representation, int fp8, int kv_heads, int head_dim, int value_dim,
                  int block_size, int spans) {
  return new winnow::Layer({.dtype = winnow::DType::kBFloat16,
                            .representation = static_cast<winnow::Representation>(representation),
                            .value_in_key = value_dim < head_dim,
                            .fp8 = fp8 != 0,
                            .kv_heads = kv_heads,
                            .head_dim = head_dim,
                            .value_dim = value_dim,
                            .block_size = block_size},
                           spans);
}

void DeleteLayer(void* layer) { delete static_cast<winnow::Layer*>(layer); }

// Appends the items' tokens if asked, represents the units that they complete, and attends.
double RunLayer(void* layer, const void* items, int count, int append, const void* attention) {
  return static_cast<winnow::Layer*>(layer)->Run(
      {static_cast<const winnow::Item*>(items), static_cast<size_t>(count)}, append != 0,
      static_cast<const winnow::Attention*>(attention));
}
}

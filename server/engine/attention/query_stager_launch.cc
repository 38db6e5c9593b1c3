// A QueryStager's part of a launch: the descriptors of its tokens, and their operands.
#include <numeric>

#include "server/engine/attention/query_stager.h"

namespace winnow {

bool QueryStager::Stage(Launch& launch) {
  // Unless it has come to rows that are no item's, it stops because the launch is full.
  for (int64_t end = -1; Seek(next_) != nullptr;) {
    const int64_t first = RowOf(next_);
    const int64_t count = first == end ? 0 : Admit(first, launch);
    if (count == 0) return false;
    StageRows(first, count, launch);
    end = first + count;
  }
  return true;
}

void QueryStager::StageRows(int64_t first, int64_t count, Launch& launch) {
  const Geometry& g = geometry();
  const int heads = plan_.q_heads;

  // The tensors cross in one piece each.
  Operands all = plan_.logits;
  const int64_t q_bytes = plan_.q_bytes();
  all.q = Rows::Packed(launch.Input(plan_.q + first * q_bytes, count * q_bytes, call_->region),
                       heads, g.key_bytes());
  if (const std::optional<InputTensor>& sinks = plan_.options->sink_logits) {
    all.sink_logits =
        reinterpret_cast<float*>(launch.Input(sinks->data.data(), std::ssize(sinks->data)));
  }
  if (result_ != nullptr) {
    const int64_t bytes = plan_.output_bytes();
    all.output =
        Rows::Packed(launch.Output({output_ + first * bytes, count * bytes}, call_->region), heads,
                     g.value_bytes());
    all.lse = launch.Output(&Elements<float>(result_->lse)[first * heads], count * heads);
  }

  for (int done = 0; done < count;) {
    const Batch::Item& item = *Seek(next_);
    StagedTokens tokens = {TakeTokens(count - done), all};
    const int taken = tokens.descriptor.tokens;
    tokens.operands.q.data = all.q.at(done, 0);
    tokens.operands.channel_scales = scales_[next_.item];
    tokens.operands.layer = static_cast<int>(item.request->layer);
    if (result_ == nullptr) {
      StageScores(first + done, tokens, launch);
    } else {
      tokens.operands.output.data = all.output.at(done, 0);
      tokens.operands.lse += int64_t{done} * heads;
      const ReadBytes before = {bytes_read_, dense_bytes_};
      StageReads(item, first + done, tokens, launch);
      if (tokens.descriptor.selector.budget < kMaxTokens) {
        sparse_ += {bytes_read_ - before.read, dense_bytes_ - before.dense};
      }
    }
    launch.AddQueries(tokens);
    done += taken;
  }
}

Descriptor QueryStager::TakeTokens(int64_t most) {
  const Batch& batch = *plan_.batch;
  const Batch::Item& item = batch.items[next_.item];
  Descriptor descriptor = batch.Describe(item);
  descriptor.position = plan_.Position(item, next_.token);
  descriptor.causal = plan_.options->causal;
  descriptor.selector = plan_.selectors[next_.item];

  // Their lists must be of one width, or not needed. Each row of scores has a shape of its own.
  const auto list_width = [&] {
    const Pick pick = PickAt(next_);
    return IsScored(pick) ? pick.count : 0;
  };
  const int width = list_width();
  const auto follows = [&] {
    const int expected = descriptor.position + (descriptor.causal ? descriptor.tokens : 0);
    return plan_.Position(item, next_.token) == expected && list_width() == width;
  };
  do {
    ++descriptor.tokens;
    ++next_.token;
  } while (scores_ == nullptr && descriptor.tokens < most && next_.token < item.tokens &&
           follows());
  return descriptor;
}

void QueryStager::StageScores(int64_t row, StagedTokens& tokens, Launch& launch) {
  const int64_t kv_heads = geometry().kv_heads;
  const Pick pick = tokens.descriptor.selector.PickFor(geometry(), tokens.descriptor.View(0));
  const int64_t stride = scores_->scores.shape[2];
  float* to =
      Elements<float>(scores_->scores).data() + row * kv_heads * stride + pick.entries.begin;
  int& count = Elements<int>(scores_->counts)[row];
  count = pick.count;
  if (const Selector& selector = tokens.descriptor.selector; selector.samples) {
    count = pick.exact() ? 0 : selector.StripesFor(geometry(), pick.entries).drawn;
    if (pick.exact()) {
      // It has no stripes, and nothing for the device to do.
      for (int head = 0; head < kv_heads; ++head) {
        std::fill_n(to + head * stride, pick.count, std::numeric_limits<float>::infinity());
      }
      tokens.descriptor.tokens = 0;
      return;
    }
  }
  tokens.descriptor.reads = Reads::kNothing;
  tokens.operands.scores = launch.Output(to, pick.entries.size(), kv_heads, stride);
  launch.KeepForScoring(ScoringBytes(pick));
}

void QueryStager::ReportAll(const Pick& pick, int64_t row) const {
  for (int head = 0; head < geometry().kv_heads; ++head) {
    const int64_t first = (row * lists_->shape[1] + head) * lists_->shape[2];
    const std::span entries = Elements<int>(*lists_).subspan(first, pick.count);
    std::iota(entries.begin(), entries.end(), pick.entries.begin);
    if (result_->weights)
      std::fill_n(Elements<float>(*result_->weights).data() + first, pick.count, 1);
  }
}

void QueryStager::StageReads(const Batch::Item& item, int64_t row, StagedTokens& tokens,
                             Launch& launch) {
  const Geometry& g = geometry();
  const Descriptor& descriptor = tokens.descriptor;
  for (int nth = 0; nth < descriptor.tokens; ++nth) {
    dense_bytes_ += KvBytes(g, descriptor.View(nth).size());
  }
  if (plan_.named) {
    bytes_read_ += plan_.named->Stage(*item.layer, row, tokens, launch);
    if (on_host()) bytes_in_place_ = bytes_read_;
    return;
  }

  // Several tokens of one item would compete for the hot ones, and a long dense query flush them.
  const Pick first = descriptor.selector.PickFor(g, descriptor.View(0));
  const int room = on_host() ? item.layer->hot().tokens() : 0;
  const bool hot = room > 0 && item.tokens == 1 && first.count > 0 &&
                   (!first.exact() || first.count << first.shift <= room);
  for (int nth = 0; nth < descriptor.tokens; ++nth) {
    const Pick pick = descriptor.selector.PickFor(g, descriptor.View(nth));
    bytes_read_ += BytesRead(geometry(), pick);
    if (on_host() && !hot) bytes_in_place_ += KvBytes(geometry(), pick.tokens);
    if (!pick.exact()) launch.KeepForScoring(ScoringBytes(pick));
    if (pick.exact() && lists_ != nullptr) ReportAll(pick, row + nth);
  }
  if (descriptor.selector.prefill_mass > 0) return StageBands(tokens, launch);
  if (first.exact() && !hot) return;

  const int64_t lists = int64_t{descriptor.tokens} * g.kv_heads;
  // A word for each entry, which goes to the reply's tensor if there is one.
  const auto words = [&]<typename Word>(Word, Tensor* reported) {
    if (reported == nullptr || first.exact()) {
      return reinterpret_cast<Word*>(launch.Scratch(lists * first.count * kWord));
    }
    const int64_t stride = reported->shape[2];
    return launch.Output(&Elements<Word>(*reported)[row * g.kv_heads * stride], first.count, lists,
                         stride);
  };
  tokens.operands.lists = {words(0, lists_), words(0, nullptr), first.count};
  tokens.operands.reports_lists = lists_ != nullptr && !first.exact();
  if (hot) StageFetch(*item.layer, first, row, tokens, launch);
  if (first.stripes > 0) {
    tokens.operands.draws.weights = words(0.0F, result_->weights ? &*result_->weights : nullptr);
    StageBars(first, row, tokens, launch);
  } else if (!first.exact()) {
    StageWeighing(row, tokens, launch);
  }
}

void QueryStager::StageFetch(Layer& layer, const Pick& pick, int64_t row, StagedTokens& tokens,
                             Launch& launch) {
  const int64_t kv_heads = geometry().kv_heads;
  tokens.descriptor.fetched = true;
  HotTokens& hot = tokens.operands.hot = layer.hot().Use(layer.length(), pick.shift);
  fetches_.push_back({row, std::vector<int>(kv_heads * hot.sets())});
  hot.misses = launch.Output(fetches_.back().misses.data(), kv_heads * hot.sets());
  hot_lookups_ += kv_heads * (pick.stripes > 0 ? pick.tokens : pick.count << pick.shift);
}

void QueryStager::StageBars(const Pick& pick, int64_t row, StagedTokens& tokens, Launch& launch) {
  const int64_t count = tokens.descriptor.tokens * BarCount(pick);
  Draws& draws = tokens.operands.draws;
  draws.stripes = pick.stripes;
  if (!result_->mass) {
    draws.bars = reinterpret_cast<HeadBar*>(launch.Scratch(count * int64_t{sizeof(HeadBar)}));
    return;
  }
  tokens.descriptor.weighed = true;
  bars_.push_back({row, pick.stripes, std::vector<HeadBar>(count)});
  draws.bars = launch.Output(bars_.back().values.data(), count);
}

void QueryStager::StageBands(StagedTokens& tokens, Launch& launch) {
  const Geometry& g = geometry();
  const Range all = tokens.descriptor.positions();
  const Range sparse = {std::max(all.begin, Prefill::kExactTokens), all.end};
  if (sparse.size() <= 0) return;
  const Range bands = sparse.pieces(kBandTokens);
  const int64_t lists = int64_t{bands.size()} * g.kv_heads;
  const int width = CeilDiv(all.end, kGroupTokens);
  const auto words = [&] { return reinterpret_cast<int*>(launch.Scratch(lists * width * kWord)); };
  prefilled_.push_back({sparse, std::vector<int>(lists)});
  tokens.operands.bands = {words(), words(), launch.Output(prefilled_.back().skipped.data(), lists),
                           width};
  for (int band = bands.begin; band < bands.end; ++band) {
    const int seen = sparse.within(band, kBandTokens).end;
    launch.KeepForScoring(ProbeBytes(plan_.q_heads, seen));
    const int64_t probed = int64_t{kBandProbes} * seen * g.kv_heads * g.stored_bytes(g.head_dim);
    bytes_read_ += probed;
    if (on_host()) bytes_in_place_ += probed;
  }
}

void QueryStager::StageWeighing(int64_t row, StagedTokens& tokens, Launch& launch) {
  const int kv_heads = geometry().kv_heads;
  const int64_t count = tokens.descriptor.tokens;
  if (tokens.descriptor.selector.mass > 0) {
    tokens.descriptor.weighed = true;
    tokens.operands.dropped = launch.Output(&dropped_[row * kv_heads], count * kv_heads);
  }
  if (result_->mass) {
    tokens.descriptor.weighed = true;
    tokens.operands.skipped =
        launch.Output(&Elements<float>(*result_->mass)[row * plan_.q_heads], count * plan_.q_heads);
  }
}

}  // namespace winnow

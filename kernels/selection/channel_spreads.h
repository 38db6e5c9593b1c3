// Measures how far each channel of a layer's queries and keys spreads, and finds the channel scales
// that suit them. See docs/selection.md.
#pragma once

#include <algorithm>
#include <vector>

namespace winnow {

class ChannelSpreads {
 public:
  ChannelSpreads(int kv_heads, int head_dim)
      : heads_(kv_heads, {.queries = {std::vector<double>(head_dim)},
                          .keys = {std::vector<double>(head_dim)}}) {}

  // Rows that are not finite, or do not spread at all, are left out.
  //
  // One of the query heads that share the KV head.
  void AddQuery(int kv_head, const float* q, int heads_per_kv);
  // `center` is the mean of the keys near it, or just one of those.
  void AddKey(int kv_head, const float* key, const float* center);
  // Halves the say of all that has been added so far, for heads that have had this many rows.
  void Forget(int rows);

  // Of the KV head that has had the most.
  int queries() const;

  // [kv_heads, head_dim], with a median of 1 in each head. A head with fewer keys than this gets
  // ones, and one with fewer queries gets scales from its keys alone.
  std::vector<float> Scales(int least_keys, int least_queries) const;

 private:
  struct Squares {
    std::vector<double> sums;
    double rows = 0;

    template <typename SquareOf>
    void Add(double weight, const SquareOf& square);
    std::vector<double> Spreads() const;
  };
  struct Head {
    Squares queries;
    Squares keys;
  };

  std::vector<Head> heads_;
};

template <typename T>
T Median(std::vector<T> values) {
  const auto middle = values.begin() + values.size() / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace winnow

#include "kernels/selection/channel_spreads.h"

#include <cmath>
#include <span>

namespace winnow {
namespace {

// A group's mean has 8 bits, so a channel that hardly moves gains nothing from being blown up. Its
// spread counts for at least this part of its size.
constexpr double kLeastOfSize = 1.0 / 64;
// And a channel that is always zero counts for this part of its head's widest.
constexpr double kLeastOfWidest = 1.0 / 4096;
// No scale is further than this factor from its head's median.
constexpr double kMostScale = 256;
// From keys alone, spreads are brought to within this factor of their median. Evening them out
// fully does worse, since queries tend to be small where keys are.
constexpr double kToleratedSpread = 2;

double Square(double x) { return x * x; }

bool AllFinite(std::span<const float> row) {
  return std::ranges::all_of(row, [](float x) { return std::isfinite(x); });
}

}  // namespace

template <typename SquareOf>
void ChannelSpreads::Squares::Add(double weight, const SquareOf& square) {
  for (size_t c = 0; c < sums.size(); ++c) sums[c] += weight * square(c);
  rows += weight;
}

std::vector<double> ChannelSpreads::Squares::Spreads() const {
  const double least = Square(kLeastOfWidest) * std::ranges::max(sums);
  std::vector<double> spreads = sums;
  for (double& x : spreads) x = std::sqrt(std::max(x, least) / rows);
  return spreads;
}

void ChannelSpreads::AddQuery(int kv_head, const float* q, int heads_per_kv) {
  Squares& own = heads_[kv_head].queries;
  const std::span row(q, own.sums.size());
  if (!AllFinite(row) || std::ranges::count(row, 0) == std::ssize(row)) return;
  own.Add(1.0 / heads_per_kv, [&](size_t c) { return Square(q[c]); });
}

void ChannelSpreads::AddKey(int kv_head, const float* key, const float* center) {
  Squares& own = heads_[kv_head].keys;
  const std::span row(key, own.sums.size());
  if (!AllFinite(row) || !AllFinite({center, row.size()})) return;
  if (std::equal(row.begin(), row.end(), center)) return;
  own.Add(1, [&](size_t c) {
    return Square(double{key[c]} - center[c]) + Square(kLeastOfSize * key[c]);
  });
}

void ChannelSpreads::Forget(int rows) {
  for (Head& head : heads_) {
    for (Squares* squares : {&head.queries, &head.keys}) {
      if (squares->rows < rows) continue;
      squares->rows /= 2;
      for (double& sum : squares->sums) sum /= 2;
    }
  }
}

int ChannelSpreads::queries() const {
  double most = 0;
  for (const Head& head : heads_) most = std::max(most, head.queries.rows);
  return static_cast<int>(std::lround(most));
}

std::vector<float> ChannelSpreads::Scales(int least_keys, int least_queries) const {
  std::vector<float> all;
  for (const auto& [queries, keys] : heads_) {
    if (keys.rows < least_keys) {
      all.resize(all.size() + keys.sums.size(), 1);
      continue;
    }
    std::vector<double> scales = keys.Spreads();
    if (std::round(queries.rows) >= least_queries) {
      std::ranges::transform(queries.Spreads(), scales, scales.begin(),
                             [](double q, double k) { return std::sqrt(q / k); });
    } else {
      const double usual = Median(scales);
      for (double& k : scales) {
        k = std::clamp(k, usual / kToleratedSpread, usual * kToleratedSpread) / k;
      }
    }
    const double usual = Median(scales);
    for (const double scale : scales) {
      all.push_back(static_cast<float>(std::clamp(scale / usual, 1 / kMostScale, kMostScale)));
    }
  }
  return all;
}

}  // namespace winnow

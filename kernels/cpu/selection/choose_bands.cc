// Fills the lists of sparse prefill. bands.h defines the terms.
#include <cmath>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/primitives/rows.h"
#include "kernels/cpu/primitives/simd.h"
#include "kernels/selection/query_band.h"

namespace winnow::cpu {
namespace {

static_assert(kBandProbes == kLanes);

struct OneThread {
  static constexpr int kSize = 1;

  static int first() { return 0; }
  static auto Sum(auto x) { return x; }
  static int Before(bool /*holds*/) { return 0; }
};

// [heads_per_kv, bands of keys]: the log of each probe's mass.
std::vector<Lanes> ProbeMasses(const QueryBand& band) {
  const PagedBatch& batch = band.batch;
  const Geometry& g = batch.geometry();
  const Operands& operands = batch.OperandsOf(band.run);
  const size_t heads_per_kv = batch.tiling.heads_per_kv;
  const size_t dim = g.head_dim;
  std::vector<float> rows(kBandTokens * dim);
  std::vector<Lanes> q(heads_per_kv * dim);
  for (int column = 0; column < band.columns(); ++column) {
    Widen(band.q(column), g.head_dim, g.dtype, rows.data());
    for (size_t c = 0; c < dim; ++c) {
      q[column / kLanes * dim + c][column % kLanes] = rows[c] * operands.scale;
    }
  }

  std::vector<Lanes> masses(heads_per_kv * (band.number + 1));
  for (int number = 0; number <= band.number; ++number) {
    const Range keys = Range{0, band.queries().end}.within(number, kBandTokens);
    for (int i = 0; i < keys.size(); ++i) {
      const StoredToken token =
          batch.pool.Token(batch.TablesOf(band.run), band.kv_head, keys.begin + i);
      Widen(token.key, g.dtype, &rows[i * dim]);
    }
    for (size_t member = 0; member < heads_per_kv; ++member) {
      std::array<Lanes, kBandTokens> logits{};
      MultiplyAdd({rows.data(), kBandTokens, g.head_dim, g.head_dim, 1}, &q[member * dim],
                  /*skip_zeros=*/false, logits.data());
      for (int probe = 0; probe < kBandProbes; ++probe) {
        const int seen = std::min(keys.end, band.position(probe) + 1) - keys.begin;
        std::array<float, kBandTokens> own;
        for (int i = 0; i < seen; ++i) own[i] = logits[i][probe];
        if (const float cap = operands.soft_cap; cap > 0) {
          for (int i = 0; i < seen; ++i) own[i] = cap * std::tanh(own[i] / cap);
        }
        masses[member * (band.number + 1) + number][probe] = MassOf(own.data(), seen).log();
      }
    }
  }
  return masses;
}

void Choose(const QueryBand& band) {
  const std::vector<Lanes> masses = ProbeMasses(band);
  std::vector<float> shares(band.number + 1);
  for (int column = 0; column < band.columns(); ++column) {
    const auto mass = [&](size_t i) {
      return masses[column / kLanes * shares.size() + i][column % kLanes];
    };
    Mass total;
    for (size_t i = 0; i < shares.size(); ++i) total = total + Mass{mass(i), 1};
    for (size_t i = 0; i < shares.size(); ++i) shares[i] += std::exp(mass(i) - total.log());
  }
  band.Choose(OneThread(), shares.data());
}

}  // namespace

void ChooseBands(const PagedBatch& batch) {
  const int bands = batch.work().bands;
  const int kv_heads = batch.geometry().kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int index = 0; index < bands; ++index) {
    for (int head = 0; head < kv_heads; ++head) {
      Choose(QueryBand::Of(batch, Find::Run(batch, &Work::bands, index), index, head));
    }
  }
}

}  // namespace winnow::cpu

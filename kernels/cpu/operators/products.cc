// Products over a pattern's pairs, a row to a thread.
#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/operators/vectors.h"

namespace winnow::cpu {
namespace {

// Calls `body(index, row, sums)`, with `width` zeros to sum into.
template <typename T, typename Body>
void ForEachRow(Part rows, const Pattern& pattern, int width, const Body& body) {
#pragma omp parallel
  {
    std::vector<Wide<T>> sums;
#pragma omp for schedule(guided)
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      sums.assign(width, 0);
      body(index, pattern.rows[index], std::span(sums));
    }
  }
}

}  // namespace

void Run(const SddmmParams& params) {
  const int dim = params.dim;
  ForFloatType(params.dtype, [&]<typename T>() {
    ForEachRow<T>(params.rows, params.pattern, 0, [&](int64_t index, Row row, auto /*sums*/) {
      for (int i = 0; i < row.count; ++i) {
        Store(params.products, params.pattern.entry(row, i),
              InnerProduct(RowOf<T>(params.a, params.one_a ? 0 : index, dim),
                           RowOf<T>(params.b, params.pattern.column(row, i), dim), dim));
      }
    });
  });
}

void Run(const SpmmParams& params) {
  const int dim = params.dim;
  ForFloatType(params.dtype, [&]<typename T>() {
    ForEachRow<T>(params.rows, params.pattern, dim, [&](int64_t index, Row row, auto sums) {
      for (int i = 0; i < row.count; ++i) {
        const Values& weights = params.weights;
        const Wide<T> weight =
            weights.data == nullptr ? 1 : Load(weights, params.pattern.entry(row, i));
        if (weight == 0) continue;
        AddScaled(weight, RowOf<T>(params.x, params.pattern.column(row, i), dim), dim, sums.data());
      }
      const bool scaled = params.factors.data != nullptr && row.count > 0;
      const Wide<T> factor = scaled ? Load(params.factors, index) : 1;
      if (params.y.dtype == params.dtype)
        return StoreRow<T>(sums, factor, params.y.data, index * dim);
      for (int c = 0; c < dim; ++c) Store(params.y, index * dim + c, factor * sums[c]);
    });
  });
}

void Run(const SparseAttentionParams& params) {
  const int dim = params.dim;
  const int width = params.value_dim;
  ForFloatType(params.dtype, [&]<typename T>() {
    ForEachRow<T>(params.rows, params.pattern, width, [&](int64_t index, Row row, auto sums) {
      const Masks::OfRow masks = params.masks.of(static_cast<int>(index));
      Wide<T> largest = std::numeric_limits<Wide<T>>::lowest();
      Wide<T> total = 0;
      for (int i = 0; i < row.count; ++i) {
        const int column = params.pattern.column(row, i);
        if (!masks.keeps(column)) continue;
        const Wide<T> logit = params.scale * InnerProduct(RowOf<T>(params.q, index, dim),
                                                          RowOf<T>(params.k, column, dim), dim);
        if (logit > largest) {
          const Wide<T> decay = std::exp(largest - logit);
          for (Wide<T>& sum : sums) sum *= decay;
          total *= decay;
          largest = logit;
        }
        const Wide<T> weight = std::exp(logit - largest);
        total += weight;
        if (weight != 0) AddScaled(weight, RowOf<T>(params.v, column, width), width, sums.data());
      }
      StoreRow<T>(sums, total == 0 ? 0 : 1 / total, params.y, index * width);
    });
  });
}

}  // namespace winnow::cpu

#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/operators/vectors.h"

namespace winnow::cpu {
namespace {

// A row's logits, with -inf for those that are masked.
void LoadLogits(const SoftmaxParams& params, int64_t row, std::vector<double>& logits) {
  const SoftmaxRows& rows = params.rows;
  const Masks::OfRow masks = rows.dense() ? Masks::OfRow{} : params.masks.of(static_cast<int>(row));
  logits.assign(rows.length(row), -kInfinity);
  for (int i = 0, visible = rows.visible(row); i < visible; ++i) {
    if (!rows.dense() && !masks.keeps(rows.pattern.column(rows.pattern.rows[row], i))) continue;
    logits[i] = params.scale * Load(params.x, rows.first(row) + i);
    if (params.bias.data == nullptr) continue;
    logits[i] += Load(params.bias, row % params.bias_rows * rows.width + i);
  }
}

}  // namespace

void Run(const SoftmaxParams& params) {
  const SoftmaxRows& rows = params.rows;
  std::vector<double> logits;
#pragma omp parallel for schedule(guided) firstprivate(logits)
  for (int64_t row = rows.part.begin; row < rows.part.end; ++row) {
    LoadLogits(params, row, logits);
    double largest = std::numeric_limits<double>::lowest();
    double total = 0;
    for (const double logit : logits) largest = std::max(largest, logit);
    for (const double logit : logits) total += std::exp(logit - largest);
    const double log_total = std::log(total);
    for (int64_t entry = rows.first(row); const double logit : logits) {
      const double log_share = logit == -kInfinity ? logit : logit - largest - log_total;
      Store(params.y, entry++, rows.log ? log_share : std::exp(log_share));
    }
  }
}

void Run(const SoftmaxBackwardParams& params) {
  const SoftmaxRows& rows = params.rows;
  ForFloatType(params.dtype, [&]<typename T>() {
#pragma omp parallel for schedule(guided)
    for (int64_t row = rows.part.begin; row < rows.part.end; ++row) {
      const int64_t first = rows.first(row);
      const int visible = rows.visible(row);
      const auto at = [&](const void* values, int i) -> double {
        return static_cast<Wide<T>>(static_cast<const T*>(values)[first + i]);
      };
      const auto masked = [&](int i) {
        return i >= visible || at(params.y, i) == (rows.log ? -kInfinity : 0);
      };
      double total = 0;
      for (int i = 0; i < visible; ++i) {
        if (!masked(i)) total += at(params.grad_y, i) * (rows.log ? 1 : at(params.y, i));
      }
      for (int i = 0; i < rows.length(row); ++i) {
        const double y = at(params.y, i);
        const double grad = at(params.grad_y, i);
        const double result = rows.log ? grad - std::exp(y) * total : y * (grad - total);
        Store({params.grad_x, params.dtype}, first + i, masked(i) ? 0 : params.scale * result);
      }
    }
  });
}

}  // namespace winnow::cpu

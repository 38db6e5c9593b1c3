// Softmax over rows of any length and layout: a block per row, which it reads once per pass.
#include "kernels/cuda/operators/softmax.cuh"

namespace winnow::cuda {
namespace {

template <typename Real>
__global__ void __launch_bounds__(1024) Forward(const SoftmaxParams p) {
  const SoftmaxRows& rows = p.rows;
  const int64_t row = rows.part.begin + blockIdx.x;
  const int64_t first = rows.first(row);
  const int64_t first_bias = row % p.bias_rows * rows.width;
  const int visible = rows.visible(row);
  const Masks::OfRow masks = rows.dense() ? Masks::OfRow{} : p.masks.of(static_cast<int>(row));
  const auto logit = [&](int i) -> Real {
    if (i >= visible) return -kInfinity;
    if (!rows.dense() && !masks.keeps(rows.pattern.column(rows.pattern.rows[row], i))) {
      return -kInfinity;
    }
    const Real bias = p.bias.data == nullptr ? 0 : Load<Real>(p.bias, first_bias + i);
    return fma(static_cast<Real>(p.scale), Load<Real>(p.x, first + i), bias);
  };

  Real largest = Largest::kNeutral<Real>;
  for (int i = Thread(); i < visible; i += Threads()) largest = fmax(largest, logit(i));
  largest = AcrossRow<Largest>(largest);
  Real total = 0;
  for (int i = Thread(); i < visible; i += Threads()) total += Exp(logit(i) - largest);
  const Normalizer<Real> normalizer(AcrossRow<Total>(total), rows.log);
  for (int i = Thread(); i < rows.length(row); i += Threads()) {
    const Real shifted = logit(i) - largest;
    Store(p.y, first + i, rows.log ? normalizer.LogShare(shifted) : normalizer.Share(Exp(shifted)));
  }
}

template <typename T>
__global__ void __launch_bounds__(1024) Backward(const SoftmaxBackwardParams p) {
  using Real = Wide<T>;
  const SoftmaxRows& rows = p.rows;
  const int64_t row = rows.part.begin + blockIdx.x;
  const int64_t first = rows.first(row);
  const int visible = rows.visible(row);
  const auto slope = [&](int i) {
    return Slope<Real>{static_cast<Real>(static_cast<const T*>(p.y)[first + i]),
                       static_cast<Real>(static_cast<const T*>(p.grad_y)[first + i]), rows.log};
  };

  Real total = 0;
  for (int i = Thread(); i < visible; i += Threads()) total += slope(i).term();
  total = AcrossRow<Total>(total);
  for (int i = Thread(); i < rows.length(row); i += Threads()) {
    const Real result = i < visible ? static_cast<Real>(p.scale) * slope(i).result(total) : 0;
    static_cast<T*>(p.grad_x)[first + i] = static_cast<T>(result);
  }
}

int ThreadsFor(const SoftmaxRows& rows) { return std::clamp(rows.width / 256 * 32, 32, 1024); }

}  // namespace

void Run(const SoftmaxParams& params, const Target& on) {
  if (RunInRegisters(params, on)) return;
  const auto kernel = params.x.dtype == DType::kFloat64 ? Forward<double> : Forward<float>;
  kernel<<<params.rows.part.size(), ThreadsFor(params.rows), 0, on.stream>>>(params);
}

void Run(const SoftmaxBackwardParams& params, const Target& on) {
  if (RunInRegisters(params, on)) return;
  ForFloatType(params.dtype, [&]<typename T>(T) {
    Backward<T><<<params.rows.part.size(), ThreadsFor(params.rows), 0, on.stream>>>(params);
  });
}

}  // namespace winnow::cuda

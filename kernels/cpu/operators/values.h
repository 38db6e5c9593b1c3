// Single elements of an array whose type is known only at run time.
#pragma once

#include "kernels/cpu/primitives/element.h"
#include "kernels/operators/params.h"

namespace winnow::cpu {

inline double Load(Values values, int64_t i) {
  double value = 0;
  ForFloatType(values.dtype, [&]<typename T>() {
    value = static_cast<Wide<T>>(static_cast<const T*>(values.data)[i]);
  });
  return value;
}

inline void Store(Values values, int64_t i, double value) {
  ForFloatType(values.dtype, [&]<typename T>() {
    static_cast<T*>(values.data)[i] = static_cast<T>(static_cast<Wide<T>>(value));
  });
}

}  // namespace winnow::cpu

// The requests of OperatorsService. Each runs to its end at once, in memory from the pool.
#pragma once

#include "server/engine/state.h"
#include "winnow/v1/operators.pb.h"

namespace winnow {

absl::Status BlockMeans(State&, const v1::BlockMeansRequest&, v1::BlockMeansResponse&);
absl::Status SparseDotProduct(State&, const v1::SparseDotProductRequest&,
                              v1::SparseDotProductResponse&);
absl::Status TopK(State&, const v1::TopKRequest&, v1::TopKResponse&);

}  // namespace winnow

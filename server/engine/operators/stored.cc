// Tensors and patterns that are uploaded once.
#include "server/engine/operators/layout.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {

absl::Status StoreTensor(Caller& caller, const v1::StoreTensorRequest& request,
                         v1::StoreTensorResponse& response) {
  const v1::Tensor& tensor = request.tensor();
  WINNOW_RETURN_IF_ERROR(CheckOperand(tensor, "tensor"));
  Program program(caller, &request.keep());
  program.Return(program.In(tensor, "tensor"), *response.mutable_tensor(), "tensor",
                 DTypeOf(tensor), ShapeOf(tensor));
  return program.Run();
}

absl::Status ReadTensor(Caller& caller, const v1::ReadTensorRequest& request,
                        v1::ReadTensorResponse& response) {
  if (request.tensor().handle().empty()) return Invalid("tensor has no handle, and must have one");
  WINNOW_RETURN_IF_ERROR(CheckOperand(request.tensor(), "tensor"));
  return caller.Fetch(request.tensor(), "tensor", *response.mutable_tensor());
}

absl::Status StorePattern(Caller& caller, const v1::StorePatternRequest& request,
                          v1::StorePatternResponse& response) {
  const v1::Pattern& pattern = request.pattern();
  const Shape queries =
      pattern.has_topk() ? WithoutLast(AtLeast(2, pattern.topk())) : AtLeast(1, pattern.offsets());
  WINNOW_ASSIGN_OR_RETURN(Layout parsed, ParsePattern(caller, pattern, queries, request.keys()));
  parsed.IndexKeys();
  const auto layout = std::make_shared<Layout>(std::move(parsed));

  // Once it is stored, the host needs only the rows, to cut slices by.
  const std::vector<int> query_slots = std::exchange(layout->by_query.slots, {});
  const std::vector<int> key_slots = std::exchange(layout->by_key.slots, {});
  Program program(caller, &request.keep());
  program.Store(layout,
                {program.In(layout->by_query.rows), program.In(query_slots),
                 program.In(layout->by_key.rows), program.In(key_slots)},
                [&](const Leased& stored) { Report(stored, response); });
  return program.Run();
}

}  // namespace winnow::ops

// Tensors and patterns that are uploaded once.
#include "server/engine/operators/layout.h"
#include "server/engine/operators/operators.h"

namespace winnow::ops {

absl::Status StoreTensor(Caller& caller, const InputTensor& tensor, Output& stored) {
  WINNOW_RETURN_IF_ERROR(CheckOperand(tensor, "tensor"));
  Program program(caller, caller.keep().value_or(Keep()));
  program.Return(program.In(tensor, "tensor"), stored, "tensor", DTypeOf(tensor), ShapeOf(tensor));
  return program.Run();
}

absl::Status ReadTensor(Caller& caller, const InputTensor& tensor, Output& contents) {
  if (tensor.handle.empty()) return Invalid("tensor has no handle, and must have one");
  WINNOW_RETURN_IF_ERROR(CheckOperand(tensor, "tensor"));
  return caller.Fetch(tensor, "tensor", contents);
}

absl::Status StorePattern(Caller& caller, const InputPattern& pattern, int64_t keys,
                          Receipt& receipt) {
  const Shape queries = pattern.topk ? WithoutLast(AtLeast(2, *pattern.topk))
                                     : AtLeast(1, pattern.offsets.value_or(InputTensor()));
  WINNOW_ASSIGN_OR_RETURN(Layout parsed, ParsePattern(caller, pattern, queries, keys));
  parsed.IndexKeys();
  const auto layout = std::make_shared<Layout>(std::move(parsed));

  // Once it is stored, the host needs only the rows, to cut slices by.
  const std::vector<int> query_slots = std::exchange(layout->by_query.slots, {});
  const std::vector<int> key_slots = std::exchange(layout->by_key.slots, {});
  Program program(caller, caller.keep().value_or(Keep()));
  program.Store(layout,
                {program.In(layout->by_query.rows), program.In(query_slots),
                 program.In(layout->by_key.rows), program.In(key_slots)},
                receipt);
  return program.Run();
}

}  // namespace winnow::ops

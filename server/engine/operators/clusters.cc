// Groups of queries: finding them, and moving between them and their members.
#include "server/engine/operators/operators.h"
#include "server/engine/operators/pairs.h"
#include "server/engine/operators/random.h"

namespace winnow::ops {
namespace {

constexpr int kMaxIterations = 1000;

// One for each matrix.
absl::StatusOr<std::vector<int>> ReadLengths(Caller& caller, const ClusterRequest& request,
                                             const Matrices& q) {
  std::vector<int> lengths(Product(q.leading), static_cast<int>(q.rows));
  if (!request.lengths) return lengths;
  const int64_t batch = q.leading.empty() ? 1 : q.leading[0];
  WINNOW_ASSIGN_OR_RETURN(const Indices indices,
                          caller.ReadIndices(*request.lengths, "lengths", {batch}, "[batch]"));
  WINNOW_ASSIGN_OR_RETURN(const std::vector<int> given, Narrow(indices, "lengths", q.rows));
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = given[i / (lengths.size() / batch)];
  return lengths;
}

absl::Status CheckSizes(const Caller& caller, const ClusterRequest& request, const Matrices& q) {
  const int64_t matrices = Product(q.leading);
  const int64_t most = kMaxCount / std::max<int64_t>(matrices, 1);
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of matrices", matrices, 0, kMaxCount));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of queries", q.rows, 0, most));
  WINNOW_RETURN_IF_ERROR(CheckRange("clusters", request.clusters, 1, most));
  WINNOW_RETURN_IF_ERROR(CheckRange("iterations", request.iterations, 0, kMaxIterations));
  WINNOW_RETURN_IF_ERROR(CheckRange("bits", request.bits, 1, 64));
  return caller.TakeRoom("the planes and lengths", 8 * request.bits * q.dim + 4 * matrices);
}

}  // namespace

absl::Status ClusterQueries(Caller& caller, const ClusterRequest& request, Output& query_groups,
                            Output& group_sizes) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices q, Matrices::Of(request.q, "q", "[..., queries, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckSizes(caller, request, q));
  WINNOW_ASSIGN_OR_RETURN(const std::vector<int> given_lengths, ReadLengths(caller, request, q));
  const auto bits = static_cast<int>(request.bits);
  const auto clusters = static_cast<int>(request.clusters);
  std::vector<double> normals(int64_t{bits} * q.dim);
  std::ranges::generate(normals, std::bind_front(&Random::Normal, Random(request.seed)));

  const int64_t all_rows = Product(q.leading) * q.rows;
  const int64_t all_clusters = Product(q.leading) * clusters;
  Program program(caller, caller.keep());
  const Operand data = program.In(request.q, "q");
  const Operand planes = program.In(normals);
  const Operand lengths = program.In(given_lengths);
  const Operand hashes = program.Scratch(8 * all_rows);
  const Operand centroids = program.Scratch(8 * all_clusters);
  const Operand ones = program.Scratch(4 * all_clusters * bits);
  const Operand groups =
      program.Out(query_groups, "groups", DType::kInt32, With(q.leading, {q.rows}));
  const Operand counts =
      program.Out(group_sizes, "counts", DType::kInt32, With(q.leading, {clusters}));

  using enum ClusterParams::Stage;
  const auto add = [&](ClusterParams::Stage stage, int64_t units, int64_t steps_each) {
    program.Add(units, Program::Each(8.0 * steps_each), [&, stage](Part part) {
      return ClusterParams{
          stage,  part, {data, q.dtype},          planes, lengths,  hashes, centroids, groups,
          counts, ones, static_cast<int>(q.rows), q.dim,  clusters, bits};
    });
  };
  add(kHash, all_rows, std::ssize(normals));
  add(kSeed, all_clusters, 1);
  for (int64_t round = 0; round <= request.iterations; ++round) {
    if (round > 0) add(kUpdate, all_clusters, bits);
    program.Zero(counts);
    program.Zero(ones);
    add(kAssign, all_rows, int64_t{clusters} + 4 * bits);
  }
  return program.Run();
}

absl::Status Aggregate(Caller& caller, const InputTensor& x, const InputTensor& groups,
                       const InputTensor& factors, Output& y) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices members, Matrices::Of(x, "x", "[..., queries, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckOperand(factors, "factors", members.dtype,
                                      With(members.leading, {kAny}), "[..., clusters]"));
  const int64_t clusters = factors.shape.back();
  WINNOW_ASSIGN_OR_RETURN(
      Layout layout, ParseGroups(caller, groups, With(members.leading, {members.rows}), clusters));
  Program program(caller, caller.keep());
  Pairs pairs(program, std::move(layout));
  pairs.SumQueries(
      members, {}, program.In(x, "x"),
      program.Out(y, "y", members.dtype, With(members.leading, {clusters, members.dim})),
      program.In(factors, "factors"));
  return program.Run();
}

absl::Status Broadcast(Caller& caller, const InputTensor& y, const InputTensor& groups,
                       const InputTensor& factors, Output& x) {
  WINNOW_ASSIGN_OR_RETURN(const Matrices centers, Matrices::Of(y, "y", "[..., clusters, dim]"));
  WINNOW_RETURN_IF_ERROR(CheckOperand(factors, "factors", centers.dtype,
                                      With(centers.leading, {centers.rows}), "[..., clusters]"));
  WINNOW_ASSIGN_OR_RETURN(Layout layout,
                          ParseGroups(caller, groups, With(centers.leading, {kAny}), centers.rows));
  const Shape shape = With(centers.leading, {layout.queries, centers.dim});
  Program program(caller, caller.keep());
  const Pairs pairs(program, std::move(layout));
  pairs.SumKeys(centers, {program.In(factors, "factors"), centers.dtype}, program.In(y, "y"),
                program.Out(x, "x", centers.dtype, shape));
  return program.Run();
}

}  // namespace winnow::ops

// K-means over hashes, in Hamming distance (Vyas et al., "Fast Transformers with Clustered
// Attention", 2020). Each unit of a stage is one thread's work, on either back end.
#pragma once

#include "kernels/geometry.h"
#include "kernels/operators/params.h"

namespace winnow::cluster {

// Projections are summed in float64, so that both back ends find the same signs.
template <typename Device>
WINNOW_ANYWHERE void Hash(const ClusterParams& p, int64_t row) {
  uint64_t hash = 0;
  for (int bit = 0; bit < p.bits; ++bit) {
    double projection = 0;
    for (int c = 0; c < p.dim; ++c) {
      projection += Device::Load(p.q, row * p.dim + c) * p.planes[int64_t{bit} * p.dim + c];
    }
    hash |= uint64_t{projection > 0} << bit;
  }
  p.hashes[row] = hash;
}

// Clusters start from rows that are evenly spread.
WINNOW_ANYWHERE inline void Seed(const ClusterParams& p, int64_t cluster) {
  const int64_t matrix = cluster / p.clusters;
  const int64_t row = cluster % p.clusters * p.lengths[matrix] / p.clusters;
  p.centroids[cluster] = p.lengths[matrix] == 0 ? 0 : p.hashes[matrix * p.rows + row];
}

template <typename Device>
WINNOW_ANYWHERE void Assign(const ClusterParams& p, int64_t row) {
  const int64_t matrix = row / p.rows;
  if (row % p.rows >= p.lengths[matrix]) {
    p.groups[row] = p.clusters;
    return;
  }
  const uint64_t hash = p.hashes[row];
  int nearest = 0;
  for (int cluster = 0, least = p.bits + 1; cluster < p.clusters; ++cluster) {
    const int distance = Device::CountOnes(hash ^ p.centroids[matrix * p.clusters + cluster]);
    if (distance < least) nearest = cluster, least = distance;
  }
  p.groups[row] = nearest;
  const int64_t cluster = matrix * p.clusters + nearest;
  Device::Increment(p.counts[cluster]);
  for (int bit = 0; bit < p.bits; ++bit) {
    if ((hash >> bit & 1) != 0) Device::Increment(p.ones[cluster * p.bits + bit]);
  }
}

// A tie clears the bit, and an empty cluster stays where it is.
WINNOW_ANYWHERE inline void Update(const ClusterParams& p, int64_t cluster) {
  if (p.counts[cluster] == 0) return;
  uint64_t centroid = 0;
  for (int bit = 0; bit < p.bits; ++bit) {
    centroid |= uint64_t{p.ones[cluster * p.bits + bit] > p.counts[cluster] / 2} << bit;
  }
  p.centroids[cluster] = centroid;
}

// `Device` has the three things that the back ends spell differently.
template <typename Device>
WINNOW_ANYWHERE void RunUnit(const ClusterParams& p, int64_t unit) {
  switch (p.stage) {
    case ClusterParams::Stage::kHash:
      return Hash<Device>(p, unit);
    case ClusterParams::Stage::kSeed:
      return Seed(p, unit);
    case ClusterParams::Stage::kAssign:
      return Assign<Device>(p, unit);
    case ClusterParams::Stage::kUpdate:
      return Update(p, unit);
  }
}

}  // namespace winnow::cluster

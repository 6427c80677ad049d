// The tile scheduler: which tiles of the output a block computes, and which steps of K.
#pragma once

#include <cutlass/fast_math.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/matmul/plan.h"

namespace jq::cuda {

// A tile's operands are loaded from `origin` on. Counted from there, it stores `begin` to `end`.
struct Interval {
  int origin, begin, end;
};

struct Tile {
  Interval rows, columns;
};

// One side of the output, in tiles of `step`. TMA is slow to fill a box past the edge of an array,
// so the last tile is moved back inside, and does not store what it has in common with the others.
struct TiledAxis {
  int size, step, last_origin;

  // Origins must be multiples of `alignment`, as `step` is.
  static TiledAxis make(int size, int step, int alignment) {
    if (size <= step) return {size, size, 0};
    return {size, step, size % alignment ? size / step * step : size - step};
  }

  __host__ __device__ int count() const { return ceil_div(size, step); }

  // An index past the last tile gives that tile again, with nothing to store.
  __device__ Interval at(int index) const {
    const int origin = min(index * step, last_origin);
    return {origin, index * step - origin, min(step, size - origin)};
  }
};

class TileScheduler {
 public:
  TileScheduler(TiledAxis rows, TiledAxis columns, int steps, const MatmulPlan& plan)
      : rows_(rows),
        columns_(columns),
        paired_across_(plan.share_a - 1),
        paired_down_(plan.share_b - 1),
        splits_(plan.split),
        steps_(steps / plan.split),
        longer_splits_(steps % plan.split) {
    const int down = ceil_div(rows.count(), plan.share_b);
    const int across = ceil_div(columns.count(), plan.share_a);
    const int height = ceil_div(down, ceil_div(down, kBandRows / (rows.step * plan.share_b)));
    count_ = down * across;
    last_band_ = (down - 1) / height;
    by_band_ = height * across;
    by_height_ = height;
    by_last_height_ = down - last_band_ * height;
  }

  // In clusters' worth of tiles.
  __host__ __device__ int count() const { return count_; }
  __host__ __device__ int splits() const { return splits_; }

  // A block that shares a tile of `a` has its partner beside it, and one of `b` above or below.
  // Partners have neighbouring ranks in the cluster.
  __device__ bool shares_a() const { return paired_across_; }
  __device__ int sharers() const { return 1 + paired_across_ + paired_down_; }
  __device__ int side() const { return cute::block_rank_in_cluster() & (sharers() - 1); }
  __device__ int split() const { return cute::block_rank_in_cluster() >> (sharers() - 1); }

  __device__ int first_step() const { return split() * steps_ + min(split(), longer_splits_); }
  __device__ int steps() const { return steps_ + (split() < longer_splits_); }

  // Every role in a block walks the same indices: `first`, and then `next` while `has`.
  __device__ int first() const { return cute::cluster_id_in_grid().x; }
  __device__ int next(int index) const { return index + cute::cluster_grid_dims().x; }
  __device__ bool has(int index) const { return index < count_; }

  // Tiles are numbered down a band of rows and then across it, so that the tiles in flight form
  // a square, whose operands stay in L2.
  __device__ Tile tile(int index) const {
    int band, within, across, down;
    by_band_(band, within, index);
    (band == last_band_ ? by_last_height_ : by_height_)(across, down, within);
    down += band * by_height_.divisor;
    return {rows_.at(paired_down_ ? 2 * down + side() : down),
            columns_.at(paired_across_ ? 2 * across + side() : across)};
  }

 private:
  static constexpr int kBandRows = 2048;

  TiledAxis rows_, columns_;
  int paired_across_, paired_down_;     // 0 or 1
  int splits_, steps_, longer_splits_;  // the first `longer_splits_` take one step more
  int count_, last_band_;
  cutlass::FastDivmod by_band_, by_height_, by_last_height_;
};

}  // namespace jq::cuda

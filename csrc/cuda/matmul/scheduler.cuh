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
  int expert = 0;
  bool sole_reader = false;  // in its band, of these columns of an expert's weight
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

// How the blocks of a cluster divide its work, and how clusters take turns at tiles.
class ClusterLayout {
 public:
  ClusterLayout(int steps, const MatmulPlan& plan)
      : paired_across_(plan.share_a - 1),
        paired_down_(plan.share_b - 1),
        splits_(plan.split),
        steps_(steps / plan.split),
        longer_splits_(steps % plan.split) {}

  __host__ __device__ int splits() const { return splits_; }

  // A block that shares a tile of `a` has its partner beside it, and one of `b` above or below.
  // Partners have neighbouring ranks in the cluster.
  __device__ bool shares_a() const { return paired_across_; }
  __device__ int sharers() const { return 1 + paired_across_ + paired_down_; }
  __device__ int side() const { return cute::block_rank_in_cluster() & (sharers() - 1); }
  __device__ int split() const { return cute::block_rank_in_cluster() >> (sharers() - 1); }

  __device__ int first_step() const { return split() * steps_ + min(split(), longer_splits_); }
  __device__ int steps() const { return steps_ + (split() < longer_splits_); }

  // Those steps are every tile's, unless the product is segmented: its scheduler sets a tile's own.
  __device__ void narrow(int /*index*/, int& /*first*/, int& /*end*/) const {}
  __device__ int steps_of(int /*index*/) const { return steps(); }

  // Every role in a block walks the same indices: `first`, and then `next` while the scheduler
  // `has` them. An index stands for a cluster's worth of tiles.
  __device__ int first() const { return cute::cluster_id_in_grid().x; }
  __device__ int next(int index) const { return index + cute::cluster_grid_dims().x; }

 protected:
  __device__ int own_down(int down) const { return paired_down_ ? 2 * down + side() : down; }
  __device__ int own_across(int across) const {
    return paired_across_ ? 2 * across + side() : across;
  }

 private:
  int paired_across_, paired_down_;     // 0 or 1
  int splits_, steps_, longer_splits_;  // the first `longer_splits_` take one step more
};

class DenseScheduler : public ClusterLayout {
 public:
  // Rows are dealt out evenly, so that none is loaded only to fill a tile.
  template <class Product>
  DenseScheduler(const Product& product, TiledAxis columns, int steps, const MatmulPlan& plan)
      : ClusterLayout(steps, plan), columns_(columns) {
    const int m = product.parts[0].m;
    rows_ = TiledAxis::make(m, ceil_div(m, round_up(ceil_div(m, plan.m), plan.share_b)), 1);
    const int down = ceil_div(rows_.count(), plan.share_b);
    const int across = ceil_div(columns.count(), plan.share_a);
    const int height = ceil_div(down, ceil_div(down, kBandRows / (rows_.step * plan.share_b)));
    count_ = down * across;
    last_band_ = (down - 1) / height;
    by_band_ = height * across;
    by_height_ = height;
    by_last_height_ = down - last_band_ * height;
  }

  int loaded_rows() const { return rows_.step; }
  int most_indices() const { return count_; }

  __device__ bool has(int index) const { return index < count_; }

  __device__ Tile tile(int index) const {
    int band, within, across, down;
    by_band_(band, within, index);
    (band == last_band_ ? by_last_height_ : by_height_)(across, down, within);
    down += band * by_height_.divisor;
    return {rows_.at(own_down(down)), columns_.at(own_across(across))};
  }

 private:
  TiledAxis rows_, columns_;
  int count_, last_band_;
  cutlass::FastDivmod by_band_, by_height_, by_last_height_;
};

// A tile loads as many rows as any other, and stores only those of its expert.
class RaggedScheduler : public ClusterLayout {
 public:
  template <class Product>
  RaggedScheduler(const Product& product, TiledAxis columns, int steps, const MatmulPlan& plan)
      : ClusterLayout(steps, plan),
        schedule_(product.schedule),
        columns_(columns),
        across_(ceil_div(columns.count(), plan.share_a)),
        loaded_rows_(std::min<int>(plan.m, product.parts[0].m)),
        last_origin_(product.parts[0].m - loaded_rows_),
        most_indices_(across_ * Schedule::most_tiles(product.parts[0].m, product.experts, plan.m)) {
  }

  int loaded_rows() const { return loaded_rows_; }
  int most_indices() const { return most_indices_; }

  __device__ bool has(int index) const { return index < *schedule_.count * across_; }

  __device__ Tile tile(int index) const {
    // Or the loading warp would wait for L2 between two tiles.
    const auto* following =
        schedule_.bands + unsigned(min(next(index), most_indices_ - 1)) / across_;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(following));

    const Schedule::Slot slot = schedule_.at(index, across_);
    const int origin = min(slot.first_row, last_origin_);
    return {{origin, slot.first_row - origin, slot.end_row - origin},
            columns_.at(own_across(slot.across)),
            slot.expert,
            slot.fills_band};
  }

 private:
  Schedule schedule_;
  TiledAxis columns_;
  int across_, loaded_rows_, last_origin_, most_indices_;
};

// The tiles of a dense product, for one expert after another.
class SegmentScheduler : public DenseScheduler {
 public:
  SegmentScheduler(const SegmentedProduct& product, TiledAxis columns, int steps,
                   const MatmulPlan& plan)
      : DenseScheduler(product, columns, steps, plan),
        segments_(product.segments),
        by_expert_(DenseScheduler::most_indices()),
        count_(product.experts * DenseScheduler::most_indices()) {}

  int most_indices() const { return count_; }

  __device__ bool has(int index) const { return index < count_; }

  __device__ Tile tile(int index) const {
    int expert, within;
    by_expert_(expert, within, index);
    Tile tile = DenseScheduler::tile(within);
    tile.expert = expert;
    return tile;
  }

  // These read the device's table, so they come after `begin_kernel`.
  __device__ void narrow(int index, int& first, int& end) const {
    const Segment own = segment(index);
    first = own.first;
    end = own.first + own.steps;
  }
  __device__ int steps_of(int index) const { return segment(index).steps; }

 private:
  __device__ Segment segment(int index) const { return segments_.of(by_expert_.div(index)); }

  Segments segments_;
  cutlass::FastDivmod by_expert_;
  int count_;
};

template <class Product>
using SchedulerOf =
    std::conditional_t<kIsRagged<Product>, RaggedScheduler,
                       std::conditional_t<kIsSegmented<Product>, SegmentScheduler, DenseScheduler>>;

}  // namespace jq::cuda

// Turns the sizes of a ragged product's groups into its schedule.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/matmul/schedule.h"

namespace jq::cuda {

struct Group {
  int expert, first_row, end_row;
};

// Sums a value over the threads of a block, and over all earlier calls.
template <class T, int kThreads>
class RunningSum {
 public:
  // The sum of all that came before this thread's `value`.
  __device__ T add(T value) {
    using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    T before, all;
    Scan(storage).ExclusiveSum(value, before, all);
    __syncthreads();
    before += total_;
    total_ += all;
    return before;
  }

  __device__ T total() const { return total_; }

 private:
  T total_ = 0;
};

// By a whole block. Lays the groups end to end, as far as `rows`, and returns where the last ends.
// Every thread calls `visit` equally often, with an empty group once the experts have run out.
template <int kThreads, class SizeOf, class Visit>
__device__ int for_each_group(int experts, int rows, SizeOf size_of, Visit visit) {
  RunningSum<int64_t, kThreads> sizes;
  const auto inside = [&](int64_t row) { return int(max(int64_t{0}, min(row, int64_t{rows}))); };
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int size = expert < experts ? inside(size_of(expert)) : 0;
    const int64_t start = sizes.add(size);
    visit(Group{expert, inside(start), inside(start + size)});
  }
  return inside(sizes.total());
}

template <int kThreads>
class ScheduleWriter {
 public:
  __device__ explicit ScheduleWriter(const Schedule& schedule) : schedule_(schedule) {}

  // By a whole block, with a group for each thread.
  __device__ void add(Group group) {
    const int step = schedule_.tile_rows, rows = group.end_row - group.first_row;
    const int tiles = ceil_div<unsigned>(rows, step), above = tiles_.add(tiles);
    if (!tiles) return;
    const int height = ceil_div(tiles, ceil_div(tiles, max(1, kBandRows / step)));
    for (int top = 0; top < tiles; top += height) {
      const int first_row = group.first_row + top * step;
      const int end_row = first_row + min(height * step, group.end_row - first_row);
      for (int tile = top; tile < min(top + height, tiles); ++tile) {
        schedule_.bands[above + tile] = {group.expert, first_row, end_row, above + top};
      }
    }
  }

  __device__ void finish() const {
    if (threadIdx.x == 0) *schedule_.count = tiles_.total();
  }

 private:
  const Schedule schedule_;
  RunningSum<int, kThreads> tiles_;
};

}  // namespace jq::cuda

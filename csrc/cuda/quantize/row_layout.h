// How the row kernel spreads a row over threads.
#pragma once

#include "cuda/quantize/kernels.h"

namespace jq::cuda {

inline constexpr int kMaxRowThreads = 512;

// The most chunks that a thread holds, of each input.
JQ_INLINE constexpr int max_chunks(Producer producer, DType dtype) {
  return has_two_inputs(producer) || dtype == DType::kFloat32 ? 4 : 8;
}

// The part of a group that lies in one row belongs to a team: a few lanes of a warp, a block, or
// several blocks. A thread's chunks are interleaved with those of the other lanes.
struct RowLayout {
  bool aligned;
  int chunks;            // for each thread
  int lanes;             // of a team in one block: a power of two up to 32, or else `threads`
  int threads;           // along the row, in one block
  int rows_per_block;    // more than one only if `threads` is at most 32
  int blocks_per_team;
  int blocks_per_row;
  int cluster;  // 1, or `blocks_per_row`
};

RowLayout lay_out_rows(const QuantizeParams& params, const Device& device);

}  // namespace jq::cuda

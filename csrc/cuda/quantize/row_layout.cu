#include <algorithm>
#include <bit>

#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/quantize/row_layout.h"

namespace jq::cuda {
namespace {

constexpr int kBlockThreads = 128;  // where nothing calls for another number

int tuning(const char* name, int value) { return getenv(name) ? atoi(getenv(name)) : value; }  // TUNING

bool is_aligned(const QuantizeParams& p) {
  const bool weight_fits =
      !p.weight.data || (p.weight.dtype == p.x.dtype && jq::is_aligned(p.weight.data, 16));
  return p.columns % kChunk == 0 && p.grouping.group_columns % kChunk == 0 &&
         p.codes.rows_aligned(kChunk) && p.x.rows_aligned(16) && p.second.rows_aligned(16) &&
         p.sum.rows_aligned(16) && weight_fits;
}

// Several loads in flight keep memory busy; but a small call is quickest with the most threads.
int preferred_chunks(const QuantizeParams& p, const Device& device) {
  const bool small = p.rows * p.columns <= int64_t{device.multiprocessors} * 4096;
  return tuning("JQ_CHUNKS", small ? 1 : 4);
}

RowLayout lay_out(const QuantizeParams& p, const Device& device, bool aligned) {
  const Grouping& g = p.grouping;
  const int group_chunks = ceil_div<int64_t>(g.group_columns + (aligned ? 0 : kChunk - 1), kChunk);
  const bool shares_row = normalises(p.producer) || (p.measures() && g.group_rows == 1 && g.groups_across == 1);
  const int max_threads = shares_row ? tuning("JQ_MAX", kMaxRowThreads) : tuning("JQ_BLOCK", kBlockThreads);

  // Threads that share a row should fit in one block.
  const int most_chunks = max_chunks(p.producer, p.x.dtype);
  int chunks = std::min(most_chunks, preferred_chunks(p, device));
  while (shares_row && chunks < most_chunks && p.columns + (aligned ? 0 : kChunk - 1) > chunks * kChunk * max_threads) chunks *= 2;
  const int group_threads = ceil_div(group_chunks, chunks);

  RowLayout layout = {.aligned = aligned, .rows_per_block = 1};
  int teams_per_group = 1;
  if (group_threads <= kWarpSize) {
    layout.lanes = std::bit_ceil<unsigned>(std::max(group_threads, std::min(group_chunks, 4)));
    const int64_t row_threads = g.groups_across * layout.lanes;
    layout.blocks_per_row = ceil_div<int64_t>(row_threads, max_threads);
    const int threads = ceil_div<int64_t>(row_threads, layout.blocks_per_row);
    layout.threads = threads <= kWarpSize ? std::bit_ceil<unsigned>(threads) : round_up(threads, kWarpSize);
    if (threads <= kWarpSize) layout.rows_per_block = tuning("JQ_BLOCK", kBlockThreads) / layout.threads;
  } else {
    teams_per_group = ceil_div(group_threads, max_threads);
    layout.threads = layout.lanes = round_up(ceil_div(group_threads, teams_per_group), kWarpSize);
    layout.blocks_per_row = teams_per_group * g.groups_across;
  }
  layout.chunks = ceil_div(group_chunks, layout.lanes * teams_per_group);
  layout.lane_bits = std::bit_width<unsigned>(layout.lanes - 1);
  layout.teams_per_block = layout.threads / layout.lanes;
  layout.teams_per_group = cutlass::FastDivmod(teams_per_group);
  const bool clustered = shares_row && device.hopper() && layout.blocks_per_row <= kMaxCluster;
  layout.cluster = clustered ? layout.blocks_per_row : 1;
  return layout;
}

}  // namespace

RowLayout lay_out_rows(const QuantizeParams& p, const Device& device) {
  const RowLayout layout = lay_out(p, device, is_aligned(p));
  // Only the general kernel can read a whole row again for its norm.
  const bool rereads = normalises(p.producer) && layout.cluster < layout.blocks_per_row;
  return rereads ? lay_out(p, device, false) : layout;
}

bool rows_fit_one_pass(const QuantizeParams& p, const Device& device) {
  const RowLayout layout = lay_out_rows(p, device);
  const int teams = layout.teams_per_group.divisor;
  return p.grouping.group_rows == 1 && (teams == 1 || teams == layout.cluster);
}

}  // namespace jq::cuda

#include <algorithm>
#include <bit>

#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/quantize/row_layout.h"

namespace jq::cuda {
namespace {

constexpr int kBlockThreads = 256;  // where nothing calls for another number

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
  return tuning("JQ_CHUNKS", small ? 1 : max_chunks(p.producer, p.x.dtype));
}

RowLayout lay_out(const QuantizeParams& p, const Device& device, bool aligned) {
  const Grouping& g = p.grouping;
  // An unaligned team starts early, at the chunk boundary before its first code.
  const int team_chunks = ceil_div<int64_t>(g.group_columns + (aligned ? 0 : kChunk - 1), kChunk);
  // Threads that share nothing may be cut into blocks freely.
  const bool measures_row = p.measures() && g.group_rows == 1;
  const int max_threads = normalises(p.producer) || measures_row ? tuning("JQ_MAX", kMaxRowThreads) : tuning("JQ_BLOCK", kBlockThreads);
  const int most_chunks = max_chunks(p.producer, p.x.dtype);
  int chunks = std::min(most_chunks, preferred_chunks(p, device));
  while (chunks < most_chunks && normalises(p.producer) && p.columns > chunks * kChunk * max_threads) chunks *= 2;
  const int lanes = ceil_div(team_chunks, chunks);

  RowLayout layout = {.aligned = aligned, .rows_per_block = 1, .blocks_per_team = 1};
  if (team_chunks <= kWarpSize * most_chunks) {
    layout.lanes = std::min<int>(kWarpSize, std::bit_ceil<unsigned>(lanes));
    const int64_t row_threads = g.groups_across * layout.lanes;
    layout.blocks_per_row = ceil_div<int64_t>(row_threads, normalises(p.producer) ? max_threads : tuning("JQ_BLOCK", kBlockThreads));
    const int threads = ceil_div<int64_t>(row_threads, layout.blocks_per_row);
    layout.threads = threads <= kWarpSize ? std::bit_ceil<unsigned>(threads) : round_up(threads, kWarpSize);
    if (threads <= kWarpSize) layout.rows_per_block = tuning("JQ_BLOCK", kBlockThreads) / layout.threads;
  } else {
    layout.blocks_per_team = ceil_div(team_chunks, max_threads * most_chunks);
    const int threads = round_up(ceil_div(lanes, layout.blocks_per_team), kWarpSize);
    layout.threads = layout.lanes = std::min(threads, max_threads);
    layout.blocks_per_row = layout.blocks_per_team * g.groups_across;
  }
  layout.chunks = ceil_div(team_chunks, layout.lanes * layout.blocks_per_team);

  const bool shares_row = normalises(p.producer) || (measures_row && g.groups_across == 1);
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
  return p.grouping.group_rows == 1 &&
         (layout.blocks_per_team == 1 || layout.blocks_per_team == layout.cluster);
}

}  // namespace jq::cuda

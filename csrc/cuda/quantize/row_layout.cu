#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/quantize/row_layout.h"

namespace jq::cuda {
namespace {

constexpr int kBlockThreads = 128;  // where nothing calls for another number

bool arrays_are_aligned(const QuantizeParams& p) {
  const bool weight_fits =
      !p.weight.data || (p.weight.dtype == p.x.dtype && is_aligned(p.weight.data, 16));
  return p.columns % kChunk == 0 && p.grouping.group_columns % kChunk == 0 &&
         p.codes.rows_aligned(kChunk) && p.x.rows_aligned(16) && p.second.rows_aligned(16) &&
         p.sum.rows_aligned(16) && weight_fits;
}

// Several loads in flight keep memory busy; but a small call is quickest with the most threads.
int preferred_chunks(const QuantizeParams& p, const Device& device, Form form) {
  const int64_t per_multiprocessor = p.rows * p.columns / device.multiprocessors;
  if (form == Form::kBlockTeams && per_multiprocessor <= 4096) return 1;
  if (p.producer == Producer::kSiluMul && is_common(form)) return 2;  // of each input
  // These two have the most overhead in each thread, and more chunks spread it.
  const bool long_norm = normalises(p.producer) && per_multiprocessor > (256 << 10);
  return long_norm || !has_aligned_rows(form) ? 8 : 4;
}

RowLayout lay_out(const QuantizeParams& p, const Device& device, Form form, int wanted_chunks) {
  const Grouping& g = p.grouping;
  const bool norm = normalises(p.producer);
  const int lead = has_aligned_rows(form) || is_shifted(form) || norm ? 0
                   : form == Form::kUnalignedBlockTeams               ? kEdgeChunks * kChunk
                                                                      : kChunk - 1;
  const int group_chunks = ceil_div<int64_t>(g.group_columns + lead, kChunk);
  const bool shares_row = norm || (p.measures() && g.group_rows == 1 && g.groups_across == 1);
  int max_threads = shares_row ? kMaxRowThreads : kBlockThreads;

  // Threads that share a row should fit in one block. Failing that, small blocks pack best.
  const int most_chunks = max_chunks(p.producer, p.x.dtype, form);
  int chunks = std::min(most_chunks, wanted_chunks);
  if (shares_row) {
    const auto fits = [&](int threads) { return p.columns + lead <= chunks * kChunk * threads; };
    while (chunks < most_chunks && !fits(max_threads)) chunks *= 2;
    if (norm && chunks > 1) chunks = std::max(chunks, kNormChunks);
    const bool rereads = norm && !device.hopper();
    if (!fits(max_threads) && fits(max_threads / 2 * kMaxCluster) && !rereads) max_threads /= 2;
  }
  const int group_threads = ceil_div(group_chunks, chunks);

  RowLayout layout = {.form = form, .rows_per_block = 1};
  int teams_per_group = 1;
  if (group_threads <= kWarpSize && !has_block_teams(form)) {
    // Fewer than four lanes would write less than a sector at a time.
    layout.lanes = std::bit_ceil<unsigned>(std::max(group_threads, std::min(group_chunks, 4)));
    const int64_t row_threads = g.groups_across * layout.lanes;
    layout.blocks_per_row = ceil_div<int64_t>(row_threads, max_threads);
    const int threads = ceil_div<int64_t>(row_threads, layout.blocks_per_row);
    const bool stacks_rows = threads <= kWarpSize && !is_common(form);
    layout.threads = stacks_rows ? std::bit_ceil<unsigned>(threads) : round_up(threads, kWarpSize);
    if (stacks_rows) layout.rows_per_block = kBlockThreads / layout.threads;
    layout.chunks = ceil_div(group_chunks, layout.lanes);
  } else {
    teams_per_group = ceil_div(group_threads, max_threads);
    // Each thread and block of a norm must hold a whole subtree of its sum.
    const int multiple = !norm                 ? kWarpSize
                         : teams_per_group > 1 ? max_threads
                         : chunks == 1         ? kNormChunks * kWarpSize
                                               : kWarpSize;
    layout.threads = layout.lanes = round_up(ceil_div(group_threads, teams_per_group), multiple);
    layout.chunks = norm ? chunks : ceil_div(group_chunks, layout.lanes * teams_per_group);
    layout.blocks_per_row = teams_per_group * g.groups_across;
  }
  layout.lane_bits = std::bit_width<unsigned>(layout.lanes - 1);
  layout.teams_per_block = layout.threads / layout.lanes;
  layout.teams_per_group = cutlass::FastDivmod(teams_per_group);
  const bool clustered = shares_row && device.hopper() && layout.blocks_per_row <= kMaxCluster;
  layout.cluster = clustered ? layout.blocks_per_row : 1;
  return layout;
}

RowLayout lay_out(const QuantizeParams& p, const Device& device, Form form) {
  return lay_out(p, device, form, preferred_chunks(p, device, form));
}

// Of a persistent kernel, on one multiprocessor.
int blocks_with_registers(const RowLayout& layout) {
  constexpr int kSchedulers = 4, kRegistersOfEach = 16 * 1024;
  constexpr int kWarps = kSchedulers * (kRegistersOfEach / (kPersistentRegisters * kWarpSize));
  return kWarps * kWarpSize / layout.threads;
}

// The blocks that fit on the chip at once, or 0 where the persistent kernel gains nothing: for few
// rows, for threads with more chunks, and with a residual, whose loads keep memory busy anyway.
int count_persistent_blocks(const QuantizeParams& p, const Device& device,
                            const RowLayout& layout) {
  const int resident = blocks_with_registers(layout);
  const int blocks = resident * device.multiprocessors;
  const bool suits =
      p.producer == Producer::kRmsNorm && layout.chunks == kNormChunks && !is_shifted(layout.form);
  return suits && resident > 1 && p.rows > blocks ? blocks : 0;
}

// For shifted rows, if there are more of them than blocks that fit on the chip at once.
std::optional<RowLayout> lay_out_buffered(const QuantizeParams& p, const Device& device,
                                          Form form) {
  if (!device.hopper() || !is_buffered(p.producer, form)) return std::nullopt;
  RowLayout layout = lay_out(p, device, form, kNormChunks);
  if (layout.blocks_per_row > 1) return std::nullopt;
  layout.persistent_blocks = blocks_with_registers(layout) * device.multiprocessors;
  return p.rows > layout.persistent_blocks ? std::optional(layout) : std::nullopt;
}

// Short rows have enough blocks in flight, and only lose by it.
int rows_to_prefetch(const QuantizeParams& p) {
  constexpr int kLeastRowBytes = 8 << 10, kBytesAhead = 2 << 20;
  const int64_t row_bytes = p.columns * size_of(p.x.dtype) * (1 + has_two_inputs(p.producer));
  return row_bytes < kLeastRowBytes ? 0 : kBytesAhead / row_bytes;
}

// SiLU gains by shifting only where it could not load even pairs of values.
Form unaligned_block_form(const QuantizeParams& p) {
  const bool in_pairs = p.x.rows_aligned(4) && p.second.rows_aligned(4) && p.codes.rows_aligned(2);
  const bool shifts = p.producer == Producer::kSiluMul ? !in_pairs : normalises(p.producer);
  return shifts ? Form::kShiftedBlockTeams : Form::kUnalignedBlockTeams;
}

std::optional<RowLayout> lay_out_common_case(const QuantizeParams& p, const Device& device) {
  const Grouping& g = p.grouping;
  const bool one_static_scale = is_static(p.rule) && g.count == 1;
  const bool row_by_row = p.measures() && g.group_rows == 1;
  if (p.x.dtype == DType::kFloat32 || p.zero_point || !(one_static_scale || row_by_row) ||
      p.rows > kMaxGridRows) {
    return std::nullopt;
  }
  const bool groups = g.groups_across > 1, aligned = arrays_are_aligned(p);
  // A block for each short row is wasteful, but these kernels are the quickest to finish a few.
  const bool few_plain_rows =
      aligned && p.producer == Producer::kPlain && p.rows <= 16 * device.multiprocessors;
  if (p.columns <= kWarpSize * 4 * kChunk && !few_plain_rows) return std::nullopt;
  const bool stores_pairs = p.columns % (2 * kChunk) == 0 && p.codes.rows_aligned(2 * kChunk);
  if (groups && (g.group_columns != kScaleBlock || (aligned && !stores_pairs))) return std::nullopt;
  if (p.weight.data && p.weight.dtype != p.x.dtype) return std::nullopt;
  for (const Matrix& matrix : {p.x, p.second, p.codes, p.sum}) {
    if (!std::in_range<uint32_t>(matrix.stride)) return std::nullopt;
    // A shifted load counts on a whole row's memory before and after the row that it reads.
    if (!aligned && matrix.data && matrix.stride < p.columns) return std::nullopt;
  }

  const Form form = aligned  ? (groups ? Form::kGroupTeams : Form::kBlockTeams)
                    : groups ? Form::kShiftedGroupTeams
                             : unaligned_block_form(p);
  if (const auto buffered = lay_out_buffered(p, device, form)) return buffered;
  RowLayout layout = lay_out(p, device, form);
  const bool shares_row = normalises(p.producer) || (row_by_row && has_block_teams(form));
  if (shares_row && layout.blocks_per_row > 1) return std::nullopt;
  layout.persistent_blocks = count_persistent_blocks(p, device, layout);
  if (is_shifted(form)) layout.rows_ahead = rows_to_prefetch(p);
  return layout;
}

}  // namespace

RowLayout lay_out_rows(const QuantizeParams& p, const Device& device) {
  if (const auto layout = lay_out_common_case(p, device)) return *layout;
  if (arrays_are_aligned(p)) {
    const RowLayout layout = lay_out(p, device, Form::kAligned);
    // Only `Form::kUnaligned` can read a whole row again for its norm.
    if (!normalises(p.producer) || layout.cluster == layout.blocks_per_row) return layout;
  }
  return lay_out(p, device, Form::kUnaligned);
}

int shared_bytes_for(const QuantizeParams& p, const RowLayout& layout) {
  if (!is_shifted(layout.form)) return 0;
  const int buffered_rows = layout.persistent_blocks ? 1 + has_two_inputs(p.producer) : 0;
  return layout.threads / kWarpSize * kStagingBytes + buffered_rows * buffered_row_bytes(p.columns);
}

bool rows_fit_one_pass(const QuantizeParams& p, const Device& device) {
  const RowLayout layout = lay_out_rows(p, device);
  const int teams = layout.teams_per_group.divisor;
  return p.grouping.group_rows == 1 && (teams == 1 || teams == layout.cluster);
}

}  // namespace jq::cuda

// How the row kernel spreads a row over threads.
#pragma once

#include <cutlass/fast_math.h>

#include "cuda/quantize/kernels.h"

namespace jq::cuda {

inline constexpr int kMaxRowThreads = 512;
inline constexpr int64_t kMaxGridRows = 65535;
inline constexpr int kNormChunks = 4;  // fixes the order of a norm's sum; see `sum_over_row`
inline constexpr int kPersistentRegisters = 80;

// The common forms, which come first, serve what models do at every layer: 16-bit rows with
// symmetric codes. They know most of their layout at compile time.
enum class Form : uint8_t {
  kBlockTeams,           // a row has one scale, and is in one block unless the scale is static
  kGroupTeams,           // a few lanes take a group of 128, and store 16 codes at a time
  kUnalignedBlockTeams,  // `kBlockTeams` for rows that are not aligned and have no norm
  kShiftedBlockTeams,    // the same for any producer; see shifted.cuh
  kShiftedGroupTeams,    // `kGroupTeams` for rows that are not aligned
  kAligned,
  kUnaligned,
};

constexpr bool is_common(Form form) { return form < Form::kAligned; }
constexpr bool is_shifted(Form form) {
  return form == Form::kShiftedBlockTeams || form == Form::kShiftedGroupTeams;
}
constexpr bool has_aligned_rows(Form form) {
  return form == Form::kBlockTeams || form == Form::kGroupTeams || form == Form::kAligned;
}
constexpr bool has_group_teams(Form form) {
  return form == Form::kGroupTeams || form == Form::kShiftedGroupTeams;
}
constexpr bool has_block_teams(Form form) { return is_common(form) && !has_group_teams(form); }

// The shared memory of each warp in a shifted form: four 16-bit chunks a lane, and room to overrun.
inline constexpr int kStagingBytes = 2048 + 32;

// The shared memory for a 16-bit row in a `RowBuffer`, with room to shift it.
JQ_INLINE constexpr int buffered_row_bytes(int columns) { return round_up(2 * columns, 16) + 16; }

// In `kUnalignedBlockTeams`, a row's first and last eight elements are chunks of their own. They
// overlap the chunks in between, whose codes are aligned; doing an element twice changes neither a
// range nor a code.
inline constexpr int kEdgeChunks = 2;

// The part of a group that lies in one row belongs to one or more teams. A team is a few lanes of a
// warp, or a whole block. The lanes of a warp that are in one team take consecutive chunks, in
// turns.
struct RowLayout {
  Form form;
  int chunks;     // for each thread
  int lanes;      // in a team: a power of two up to 32, or else `threads`
  int lane_bits;  // the low bits of `threadIdx.x` that say which lane
  int threads;    // along the row, in one block
  int teams_per_block;
  int rows_per_block;  // more than one only if `threads` is at most 32
  int blocks_per_row;
  int cluster;            // 1, or `blocks_per_row`
  int persistent_blocks;  // if not 0, this many blocks loop over the rows
  int rows_ahead;         // if not 0, each row has the one this far below it prefetched
  cutlass::FastDivmod teams_per_group;
};

constexpr bool is_compiled(Producer producer, DType dtype, Form form) {
  if (form == Form::kUnalignedBlockTeams && normalises(producer)) return false;
  if (form == Form::kShiftedBlockTeams && producer == Producer::kPlain) return false;
  return size_of(dtype) == 2 || !is_common(form);
}

// The most chunks that a thread holds, of each input.
constexpr int max_chunks(Producer producer, DType dtype, Form form) {
  if (producer == Producer::kSiluMul && has_group_teams(form)) return 2;
  if (dtype == DType::kFloat32 || has_two_inputs(producer) || has_group_teams(form)) return 4;
  return producer == Producer::kPlain || form == Form::kBlockTeams ? 8 : 4;
}

// Whether there is a `buffered_row_kernel`, whose threads have `kNormChunks` chunks.
constexpr bool is_buffered(Producer producer, Form form) {
  return normalises(producer) ? is_shifted(form) : form == Form::kShiftedBlockTeams;
}

RowLayout lay_out_rows(const QuantizeParams& params, const Device& device);

int shared_bytes_for(const QuantizeParams& params, const RowLayout& layout);

}  // namespace jq::cuda

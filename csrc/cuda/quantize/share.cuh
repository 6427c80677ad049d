// The elements that belong to one thread of the row kernel.
#pragma once

#include "cuda/quantize/shifted.cuh"

namespace jq::cuda {

// The grid's x runs along a row, and its y and z down the rows. A thread past the last row or
// group has no elements, but takes part in reductions.
//
// In `Form::kUnaligned`, a group's first chunk starts early, so that its codes are aligned. Not for
// a norm, whose sum would then depend on the row's address.
template <int kCount, Form kForm>
struct Share {
  static constexpr bool kAligned = has_aligned_rows(kForm), kCommon = is_common(kForm);
  static constexpr int kGroupLanes = kScaleBlock / kChunk / kCount;  // of a group team

  unsigned row;
  int group;    // along the row
  int part;     // which of its group's teams this thread is in
  bool leader;  // the first lane of a team that has elements
  int first_column, step;
  int begin, end;           // of the group, counted from `first_column`
  bool holds_edge = false;  // as its first chunk; see `kEdgeChunks`
  int edge;                 // that chunk's column

  __device__ Share(const QuantizeParams& p, const RowLayout& layout, bool backwards) {
    if constexpr (kCommon) {
      place_in_common_form(p, layout);
    } else {
      place(p, layout, backwards);
    }
  }

  __device__ int64_t group_index(const QuantizeParams& p) const {
    if (has_block_teams(kForm)) return row;
    return group + (kCommon ? row * p.grouping.groups_across : p.grouping.first_group_of_row(row));
  }

  // Not for edge chunks.
  __device__ Window<kAligned> window(int chunk) const { return {chunk * step, begin, end}; }

  // Starts to load the whole chunks, and makes the others zero.
  template <class T>
  __device__ __forceinline__ void load(const T* row_start, Chunk<T> (&chunks)[kCount]) const {
    const T* source = row_start + first_column;
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunks[i] = {};
    with_widest_unit<T, kAligned>(source, [&]<class Unit>(Unit) {
      for_whole_chunks([&](int i) { chunks[i] = load_whole<Unit>(source + i * step); });
    });
  }

  // Fills in the partial chunks. This waits for memory, so it comes after every `load`.
  template <class T>
  __device__ __forceinline__ void load_edges(const T* row_start, Chunk<T> (&chunks)[kCount]) const {
    if (holds_edge) chunks[0] = load_whole<Bits<T>>(row_start + edge);
    for_partial_chunks([&](int i) { chunks[i] = window(i).load_part(row_start + first_column); });
  }

  template <class T>
  __device__ __forceinline__ void store(T* row_start, const Chunk<T> (&chunks)[kCount]) const {
    if constexpr (is_shifted(kForm)) return store_shifted(row_start, *this, chunks);
    T* target = row_start + first_column;
    if constexpr (kForm == Form::kGroupTeams && sizeof(T) == 1) return store_pairs(target, chunks);
    with_widest_unit<T, kAligned || (kCommon && sizeof(T) == 1)>(target, [&]<class Unit>(Unit) {
      for_whole_chunks([&](int i) { store_whole<Unit>(target + i * step, chunks[i]); });
    });
    if (holds_edge) store_whole<Bits<T>>(row_start + edge, chunks[0]);
    for_partial_chunks([&](int i) { window(i).store_part(target, chunks[i]); });
  }

 private:
  // Neighbouring lanes swap every other chunk, so that each has 16 consecutive codes. That halves
  // the cache lines that a warp's stores visit.
  __device__ __forceinline__ void store_pairs(uint8_t* target, const Codes (&codes)[kCount]) const {
    const bool right = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint64_t first = bit_cast<uint64_t>(codes[i]),
                     second = bit_cast<uint64_t>(codes[i + 1]);
      const uint64_t taken = __shfl_xor_sync(kAllLanes, right ? first : second, 1);
      const int column = i * step + (right ? step - kChunk : 0);
      if (column >= end) continue;
      *reinterpret_cast<ulonglong2*>(target + column) = {right ? taken : first,
                                                         right ? second : taken};
    }
  }

  __device__ void place_in_common_form(const QuantizeParams& p, const RowLayout& layout) {
    row = blockIdx.y;
    part = begin = 0;
    if constexpr (has_block_teams(kForm)) {
      const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % kWarpSize;
      group = 0;
      step = kWarpSize * kChunk;  // a constant, so that one address serves all the chunks
      first_column = ((thread - lane) * layout.chunks + lane) * kChunk;
      if (kCount == 1 && normalises(p.producer)) {  // four warps share what one would hold
        const unsigned warp = thread / kWarpSize;
        first_column = (warp / 4 * 4 + lane / 8) * step + (warp % 4 * 8 + lane % 8) * kChunk;
      }
      if (kForm == Form::kUnalignedBlockTeams) {
        first_column += -reinterpret_cast<uintptr_t>(p.codes.row<uint8_t>(row)) % kChunk;
        first_column -= kEdgeChunks * kChunk;
        holds_edge = thread < kEdgeChunks;
        edge = thread == 0 ? 0 : int(p.columns) - kChunk;
      }
      end = min(int(p.columns) - first_column, layout.chunks * step);
      leader = threadIdx.x == 0;
    } else {
      group = (blockIdx.x * blockDim.x + threadIdx.x) / kGroupLanes;
      step = kGroupLanes * kChunk;
      first_column = group * kScaleBlock + threadIdx.x % kGroupLanes * kChunk;
      end = int(p.columns) - first_column;
      leader = threadIdx.x % kGroupLanes == 0 && end > 0;
    }
  }

  __device__ void place(const QuantizeParams& p, const RowLayout& layout, bool backwards) {
    unsigned along = blockIdx.x, down = blockIdx.z * gridDim.y + blockIdx.y;
    if (backwards) {
      along = gridDim.x - 1 - along;
      down = gridDim.z * gridDim.y - 1 - down;
    }
    row = down * blockDim.y + threadIdx.y;
    const int team_in_block = threadIdx.x >> layout.lane_bits;
    const int lane = threadIdx.x - (team_in_block << layout.lane_bits);
    layout.teams_per_group(group, part, along * layout.teams_per_block + team_in_block);

    const bool exists = row < unsigned(p.rows) && group < int(p.grouping.groups_across);
    row = min(row, unsigned(p.rows) - 1);
    group = exists ? group : 0;
    leader = exists && lane == 0;
    step = min(layout.lanes, kWarpSize) * kChunk;

    const int width = p.grouping.group_columns, left = group * width;
    const int in_warp = unsigned(lane) % kWarpSize;
    begin = -((part * layout.lanes + lane - in_warp) * layout.chunks + in_warp) * kChunk;
    if (!kAligned && !normalises(p.producer)) {
      begin += reinterpret_cast<uintptr_t>(p.codes.row<uint8_t>(row) + left) % kChunk;
    }
    first_column = left - begin;
    end = exists ? min(begin + min(width, int(p.columns) - left), layout.chunks * step) : 0;
  }

  template <class Visit>
  __device__ __forceinline__ void for_whole_chunks(Visit visit) const {
    const bool starts_whole = kAligned || (begin <= 0 && !holds_edge);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i > 0 || starts_whole) && i * step + kChunk <= end) visit(i);
    }
  }

  // A group has at most two, so nearly every warp skips this.
  template <class Visit>
  __device__ __forceinline__ void for_partial_chunks(Visit visit) const {
    if ((kForm == Form::kUnaligned || is_shifted(kForm)) && (begin > 0 || end % kChunk != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if ((i == 0 && begin > 0) || unsigned(end - i * step - 1) < kChunk - 1) visit(i);
      }
    }
  }
};

}  // namespace jq::cuda

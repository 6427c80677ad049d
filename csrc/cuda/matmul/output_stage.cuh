// A tile of the output on its way through shared memory. The multiplying warps `fill` it and go on
// to their next tile, while other warps `drain` it: they join the parts, and store whole lines.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/activations.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/scheduler.cuh"
#include "cuda/matmul/tiles.h"
#include "cuda/matmul/warp_tiling.cuh"

namespace jq::cuda {

// Where a staged tile goes. Columns and strides count bytes.
struct alignas(16) Destination {
  uint8_t* corner;
  int64_t stride;
  Place begin, end;
  int staged_stride;
  int alignment;  // of the start and the end of every row, up to 16

  __device__ static Destination of(Tile tile, const Matrix& out, int staged_columns) {
    const int element = out.dtype == DType::kFloat32 ? 4 : 2;
    Destination to = {.stride = out.stride * element,
                      .begin = {tile.rows.begin, tile.columns.begin * element},
                      .end = {tile.rows.end, tile.columns.end * element},
                      .staged_stride = staged_row_bytes(staged_columns, element)};
    to.corner = static_cast<uint8_t*>(out.data) + tile.rows.origin * to.stride +
                int64_t{tile.columns.origin} * element;
    const uint32_t bits =
        reinterpret_cast<uintptr_t>(to.corner) | to.stride | to.begin.column | to.end.column;
    to.alignment = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 2;
    return to;
  }

  __device__ bool holds(int row, int byte) const {
    return (row >= begin.row) & (row < end.row) & (byte >= begin.column) & (byte < end.column);
  }
};

template <class Tiling>
class OutputStage {
 public:
  __device__ OutputStage(uint8_t* memory, DType dtype) : memory_(memory), dtype_(dtype) {}

  // `values` stand where a thread's sums do, from sum `begin` on.
  template <int kCount>
  __device__ __forceinline__ void fill(const float (&values)[kCount], int begin, int warp) const {
    with_output_type(dtype_, [&]<class T>(T) { fill_as<T>(values, begin, warp); });
  }

  // By `kWarps` warps, of which this is `warp`.
  template <int kWarps, class Product>
  __device__ __forceinline__ void drain(const Product& product, const Destination& to,
                                        int warp) const {
    const int row = to.begin.row + warp * kRows;
    join_parts<kWarps>(product, row, to.end.row);
    if (to.alignment == sizeof(uint4)) return copy<uint4, kWarpSize / kRows, kWarps>(to, row);
    to.alignment == sizeof(uint32_t) ? copy<uint32_t, kWarpSize, kWarps>(to, row)
                                     : copy<uint16_t, kWarpSize, kWarps>(to, row);
  }

  // Fills and drains in one, for a plain product's bfloat16 output that is aligned to 16 bytes. A
  // warp stores its own values and waits for no other. With swap-AB it has only 32 bytes of each
  // row, so in a high tile the four warps of a warpgroup store whole lines together.
  template <int kCount>
  __device__ __forceinline__ void pass_through(const float (&values)[kCount], int begin, int warp,
                                               const Destination& to) const {
    constexpr int kMostRowsAlone = 80, kUnits = kCount / kChunk;
    constexpr int kWarps = Tiling::kSwapped && Tiling::kM > kMostRowsAlone ? 4 : 1;
    constexpr unsigned kThreads = kWarps * kWarpSize;
    constexpr unsigned kAcross = Tiling::oriented(kWarps * kWarpRows, 2 * kCount).column / kChunk;
    const Place corner = Tiling::oriented((warp & -kWarps) * kWarpRows, 2 * begin);
    const auto place = [&](int i) {
      const unsigned unit = i * kThreads + threadIdx.x % kThreads;
      return Place{corner.row + int(unit / kAcross), corner.column + int(unit % kAcross) * kChunk};
    };
    fill_as<bfloat16>(values, begin, warp);
    kWarps == 1 ? __syncwarp() : meet<kWarpgroupSize>(kFirstWarpgroup + warp / 4);
    uint4 units[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units[i] = *reinterpret_cast<uint4*>(at<bfloat16>(place(i)));
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int row = place(i).row, byte = place(i).column * sizeof(bfloat16);
      auto* own = reinterpret_cast<uint4*>(to.corner + row * to.stride + byte);
      __builtin_assume(__isGlobal(own));
      if (to.holds(row, byte)) *own = units[i];
    }
  }

 private:
  static constexpr int kRows = 4;  // the warps take turns at runs of this many

  // With `kLanes` lanes side by side, each of which has four loads in flight.
  template <class Unit, int kLanes, int kWarps>
  __device__ __forceinline__ void copy(const Destination& to, int first_row) const {
    constexpr int kSpan = kLanes * sizeof(Unit), kWhole = kLanes == kWarpSize;
    constexpr int kAcross = kWhole ? 1 : Tiling::kPartColumns * 2 > 2 * kSpan ? 4 : 2;
    constexpr int kDown = 4 / kAcross, kApart = kWhole ? 1 : kWarps * kRows;
    constexpr int kAdvance = kWarps * kRows * (kWhole ? 1 : kDown);
    first_row += lane() / kLanes;
#pragma unroll 1
    for (int at = to.begin.column + lane() % kLanes * sizeof(Unit); at < to.end.column;
         at += kAcross * kSpan) {
      const uint8_t* source = memory_ + first_row * to.staged_stride + at;
      uint8_t* target = to.corner + first_row * to.stride + at;
#pragma unroll 1
      for (int rows = to.end.row - first_row; rows > 0; rows -= kAdvance) {
        const auto for_each_unit = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int down = i / kAcross * kApart, across = i % kAcross * kSpan;
            if ((down < rows) & (across < to.end.column - at)) visit(i, down, across);
          }
        };
        Unit units[4] = {};
        for_each_unit([&](int i, int down, int across) {
          units[i] = *reinterpret_cast<const Unit*>(source + down * to.staged_stride + across);
        });
        for_each_unit([&](int i, int down, int across) {
          auto* own = reinterpret_cast<Unit*>(target + down * to.stride + across);
          __builtin_assume(__isGlobal(own));
          *own = units[i];
        });
        source += kAdvance * to.staged_stride;
        target += kAdvance * to.stride;
      }
    }
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  template <class T>
  __device__ T* at(Place place) const {
    return reinterpret_cast<T*>(memory_ + place.row * staged_row_bytes(Tiling::kN, sizeof(T))) +
           place.column;
  }

  template <class T, int kCount>
  __device__ __forceinline__ void fill_as(const float (&values)[kCount], int begin,
                                          int warp) const {
    constexpr int kStride = staged_row_bytes(Tiling::kN, sizeof(T)) / sizeof(T);
    const auto distance = [=](int i) {
      return Tiling::offset(begin + i).row * kStride + Tiling::offset(begin + i).column;
    };
    if constexpr (sizeof(T) == 4) {
      T* first = at<T>(Tiling::first_place(warp));
#pragma unroll
      for (int i = 0; i < kCount; ++i) first[distance(i)] = values[i];
    } else {
      // stmatrix takes four squares of 8 x 8, and from each lane the address of one of their rows.
      Place own = Tiling::oriented(warp * kWarpRows + lane() / 8 % 2 * 8, lane() / 16 * 8);
      own.row += lane() % 8;
      T* first = at<T>(own);
      using Store =
          std::conditional_t<Tiling::kSwapped, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        const auto pair = [&](int j) { return round_pair<T>(values[i + j], values[i + j + 1]); };
        Store::copy(pair(0), pair(2), pair(4), pair(6),
                    *reinterpret_cast<cute::uint128_t*>(first + distance(i)));
      }
    }
  }

  // Each of these leaves the output of a warp's rows where their first part was.

  template <int kWarps>
  __device__ void join_parts(const PlainProduct&, int, int) const {}

  template <int kWarps>
  __device__ __forceinline__ void join_parts(const GatedProduct& product, int first_row,
                                             int end_row) const {
    constexpr int kLanes = kWarpSize / kRows, kChunks = Tiling::kPartColumns / kChunk;
    with_output_type(dtype_, [&]<class T>(T) {
#pragma unroll 1
      for (int row = first_row + lane() / kLanes; row < end_row; row += kWarps * kRows) {
        auto* chunks = reinterpret_cast<Chunk<T>*>(at<T>({row, 0}));
#pragma unroll 1
        for (int i = lane() % kLanes; i < kChunks; i += kLanes) {
          const Chunk<T> gate = chunks[i], up = chunks[kChunks + i];
          chunks[i] = activate_mul(product.activation, gate, up);
        }
      }
    });
    __syncwarp();
  }

  uint8_t* memory_;
  DType dtype_;
};

}  // namespace jq::cuda

// Hopper's warpgroup product: 64 rows by `kWidth` columns, with both operands in shared memory.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"

namespace jq::cuda {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpRows = 16;

// The type in which the tensor cores sum.
template <Math kMath>
using SumOf = std::conditional_t<kMath == Math::kInt8, uint32_t, float>;

__device__ __forceinline__ float to_float(uint32_t sum) { return float(int32_t(sum)); }
__device__ __forceinline__ float to_float(float sum) { return sum; }

template <class Sum, int kWidth>
struct Instruction;

#define JQ_FP8_WIDTH(width) \
  template <>               \
  struct Instruction<float, width> : cute::SM90::GMMA::MMA_64x##width##x32_F32E4M3E4M3_SS_TN<> {};
#define JQ_WIDTH(width) \
  JQ_FP8_WIDTH(width)   \
  template <>           \
  struct Instruction<uint32_t, width> : cute::SM90::GMMA::MMA_64x##width##x32_S32S8S8_SS_TN {};

// clang-format off
JQ_WIDTH(16)  JQ_WIDTH(32)  JQ_WIDTH(48)  JQ_WIDTH(64)  JQ_WIDTH(80)  JQ_WIDTH(96)
JQ_WIDTH(112) JQ_WIDTH(128) JQ_WIDTH(144) JQ_WIDTH(160) JQ_WIDTH(176) JQ_WIDTH(192)
JQ_WIDTH(208) JQ_WIDTH(224) JQ_WIDTH(240) JQ_WIDTH(256)
JQ_FP8_WIDTH(104) JQ_FP8_WIDTH(120)  // halves of 208 and 240
// clang-format on
#undef JQ_WIDTH
#undef JQ_FP8_WIDTH

    inline constexpr int kAddressUnit = 16;  // bytes, in which wgmma counts shared memory

__device__ __forceinline__ uint32_t tile_address(const void* tile) {
  return (cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) / kAddressUnit;
}

// One step of an operand, in rows of 128 swizzled bytes, as TMA writes them.
struct SwizzledRows {
  uint32_t address;

  __device__ SwizzledRows from_row(int row) const {
    return {address + row * kTileDepth / kAddressUnit};
  }

  // From byte `k` of each row on.
  __device__ uint64_t descriptor(int k) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRowsApart = uint64_t{8 * kTileDepth / kAddressUnit} << 32;
    return kSwizzle128 | kEightRowsApart | (address + k / kAddressUnit);
  }
};

// Up to 16 rows with no room left for more: 16 bytes of each row, then the next 16 of each. For the
// rows that are missing, wgmma reads what comes after, and its sums for them mean nothing.
struct PackedRows {
  // The size of one instruction's operand. wgmma reads at most half of it past the rows, but
  // memcheck counts it all from the descriptor's address.
  static constexpr int kOverrun = 16 * 32;

  uint32_t address, rows;

  __device__ static int offset(int row, int k, int rows) {
    return (k / kAddressUnit * rows + row) * kAddressUnit + k % kAddressUnit;
  }

  __device__ PackedRows from_row(int row) const { return {address + row, rows}; }

  __device__ uint64_t descriptor(int k) const {
    constexpr uint64_t kEightRowsApart = uint64_t{8} << 32;
    return kEightRowsApart | ((rows << 16) + address + k / kAddressUnit * rows);
  }
};

// Keeps the compiler from moving its uses of `sums` across an asynchronous product.
template <class Sum, int kCount>
__device__ __forceinline__ void pin(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

template <class Sum, int kCount, size_t... kIndices>
__device__ __forceinline__ void issue(uint64_t rows, uint64_t columns, Sum (&sums)[kCount],
                                      bool accumulate, std::index_sequence<kIndices...>) {
  Instruction<Sum, 2 * kCount>::fma(rows, columns, sums[kIndices]...,
                                    cute::SM90::GMMA::ScaleOut(accumulate));
}

// Starts sums = rows x columns over one step of K, or `+=` with `accumulate`.
template <class Columns, class Sum, int kCount>
__device__ __forceinline__ void start_product(SwizzledRows rows, Columns columns,
                                              Sum (&sums)[kCount], bool accumulate) {
  constexpr int kInstructionDepth = 32;
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kTileDepth; k += kInstructionDepth) {
    issue(rows.descriptor(k), columns.descriptor(k), sums, accumulate || k > 0,
          std::make_index_sequence<kCount>());
  }
  cute::warpgroup_commit_batch();
}

// `kLater` products that were started after this one may still be running.
template <int kLater = 0, class Sum, int kCount>
__device__ __forceinline__ void wait_for_product(Sum (&sums)[kCount]) {
  cute::warpgroup_wait<kLater>();
  pin(sums);
}

}  // namespace jq::cuda

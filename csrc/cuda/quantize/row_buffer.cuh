// Brings a block's next row into shared memory by a bulk copy, which takes no registers and hardly
// any instructions. The row need not be aligned: it is shifted on its way into the registers.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/quantize/shifted.cuh"

namespace jq::cuda {

// It lies after the warps' staging areas, and holds one row of each input.
template <class T, int kInputs>
class RowBuffer {
 public:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  // By the whole block.
  __device__ RowBuffer(const QuantizeParams& p, Barrier& filled) : p_(p), filled_(filled) {
    if (threadIdx.x == 0) {
      filled_.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }

  // By one thread, once the block has taken the row before.
  __device__ void fetch(unsigned row) const {
    if (is_copied(row)) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const uintptr_t start = address(input, row);
        const uint32_t bytes =
            round_up<uint32_t>(start % 16 + uint32_t(p_.columns) * sizeof(T), 16);
        filled_.expect_transaction(bytes);
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(cute::cast_smem_ptr_to_uint(slot(input))),
            "l"(start / 16 * 16), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&filled_))
            : "memory");
      }
    }
    filled_.arrive();
  }

  // The chunks of `share.row`, with zeros past its end.
  template <class Share, int kCount>
  __device__ __forceinline__ void take(const Share& share, Chunk<T> (&x)[kCount],
                                       Chunk<T> (&second)[kCount]) {
    filled_.wait(phase_);
    phase_ ^= 1;
    take_input(0, share, x);
    if constexpr (kInputs > 1) take_input(1, share, second);
  }

 private:
  // A copy takes whole vectors, which at the first and last row would reach outside the matrix.
  __device__ bool is_copied(unsigned row) const { return row > 0 && row + 1 < unsigned(p_.rows); }

  __device__ const Matrix& matrix(int input) const { return input ? p_.second : p_.x; }

  __device__ uintptr_t address(int input, unsigned row) const {
    return reinterpret_cast<uintptr_t>(matrix(input).template row<T>(row));
  }

  __device__ T* slot(int input) const {
    extern __shared__ uint4 staging[];
    const int offset =
        blockDim.x / kWarpSize * kStagingBytes + input * buffered_row_bytes(p_.columns);
    return reinterpret_cast<T*>(reinterpret_cast<uint8_t*>(staging) + offset);
  }

  template <class Share, int kCount>
  __device__ __forceinline__ void take_input(int input, const Share& share,
                                             Chunk<T> (&chunks)[kCount]) const {
    if (!is_copied(share.row)) {
      return ShiftedLoad<T, kCount>(p_, matrix(input), share).finish(share, chunks);
    }
    VectorPair pairs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs[i] = {};
      if (i * share.step < share.end) {
        pairs[i] =
            *reinterpret_cast<const VectorPair*>(slot(input) + share.first_column + i * share.step);
      }
    }
    extract(pairs, address(input, share.row) % 16, chunks);
    if (share.end % kChunk == 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (unsigned(share.end - i * share.step) < kChunk) share.window(i).clear_outside(chunks[i]);
    }
  }

  const QuantizeParams& p_;
  Barrier& filled_;
  uint32_t phase_ = 0;
};

}  // namespace jq::cuda

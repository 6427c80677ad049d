// Adds up the sums of the blocks that split K, through each other's shared memory.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/pipeline.cuh"

namespace jq::cuda {

// A thread cuts its `kSums` sums into one piece for each of the `kBlocks` blocks, and sends each
// piece to the thread with its own index in that block. Equal rows get equal bits, in every run.
template <class Sum, int kSums, int kThreads, int kBlocks>
class SumExchange {
 public:
  static constexpr int kPiece = kSums / kBlocks;

  // `inbox` has room for the other blocks' pieces, and `arrived` expects that many bytes.
  __device__ SumExchange(void* inbox, Barrier& arrived)
      : inbox_(static_cast<Slot*>(inbox)), arrived_(arrived) {}

  // Leaves this block's own piece at the front of `sums`.
  __device__ __forceinline__ void send(Sum (&sums)[kSums], int rank) const {
    // Registers cannot be indexed, so they are swapped until piece i belongs to block rank ^ i.
#pragma unroll
    for (int bit = 1; bit < kBlocks; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        if (i / kPiece & bit) continue;
        const Sum low = sums[i], high = sums[i + bit * kPiece];
        sums[i] = rank & bit ? high : low;
        sums[i + bit * kPiece] = rank & bit ? low : high;
      }
    }
#pragma unroll
    for (int piece = 1; piece < kBlocks; ++piece) {
      const uint32_t inbox = remote(&inbox_[piece - 1][0][threadIdx.x], rank ^ piece);
#pragma unroll
      for (int i = 0; i < kPiece; i += kPacket) {
        store(inbox + i * kThreads * sizeof(Sum), remote(&arrived_, rank ^ piece),
              &sums[piece * kPiece + i]);
      }
    }
  }

  // Adds the other blocks' pieces to the front of `sums`. Pairing them off gives every block the
  // same additions, although each holds the pieces in another order.
  __device__ __forceinline__ void receive(Sum (&sums)[kSums]) const {
    if (kBlocks > 1) arrived_.wait(0);
#pragma unroll
    for (int i = kPiece; i < kSums; i += kPacket) {
      const Packet packet = inbox_[i / kPiece - 1][i % kPiece / kPacket][threadIdx.x];
#pragma unroll
      for (int j = 0; j < kPacket; ++j) sums[i + j] = packet.sums[j];
    }
#pragma unroll
    for (int half = kSums / 2; half >= kPiece; half /= 2) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        if (i < half) sums[i] += sums[half + i];
      }
    }
  }

 private:
  static constexpr int kPacket = kPiece % 4 == 0 ? 4 : 1;

  struct alignas(kPacket * sizeof(Sum)) Packet {
    Sum sums[kPacket];
  };
  using Slot = Packet[kPiece / kPacket][kThreads];

  __device__ static uint32_t remote(const void* own, int block) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), block);
  }

  __device__ static void store(uint32_t target, uint32_t barrier, const Sum* sums) {
    const auto word = [&](int i) { return bit_cast<uint32_t>(sums[i]); };
    if constexpr (kPacket == 4) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, "
          "%5}, [%1];" ::"r"(target),
          "r"(barrier), "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)));
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
              target),
          "r"(barrier), "r"(word(0)));
    }
  }

  Slot* inbox_;
  Barrier& arrived_;
};

}  // namespace jq::cuda

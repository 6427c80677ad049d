// Carries one warp's 16 rows of a 16-bit output through shared memory, 64 columns at a time. TMA
// writes them out while the warp goes on to its next tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/epilogue.cuh"

namespace jq::cuda {

struct alignas(1024) Slab {
  static constexpr int kRows = 16, kColumns = 64;
  static constexpr int kValues = kRows * kColumns / kWarpSize;  // from each lane

  uint4 pieces[kRows][8];

  __device__ uint4& swizzled(int row, int piece) { return pieces[row][piece ^ row % 8]; }
};

inline bool tma_can_store(const MatmulParams& p) {
  return size_of(p.out.dtype) == 2 && p.out.rows_aligned(16) && p.out.stride >= p.n && p.n % 8 == 0;
}

class OutputStage {
 public:
  __device__ OutputStage(Slab* slabs, int count) : slabs_(slabs), count_(count) {}

  // `values` are in the order of wgmma's sums.
  template <class T>
  __device__ __forceinline__ void store_by_tma(const CUtensorMap& map, int row, int column,
                                               const float (&values)[Slab::kValues]) {
    Slab& slab = slabs_[next_];
    next_ = next_ + 1 == count_ ? 0 : next_ + 1;
    wait_for_free_slab();
    fill<T>(slab, values);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_3D::copy(&map, &slab, column, row, 0);
      cute::tma_store_arrive();
    }
  }

  // For rows that TMA cannot address: the warp writes each of them as one run.
  __device__ __forceinline__ void store_by_hand(const MatmulParams& p, int row, int column,
                                                const float (&values)[Slab::kValues]) {
    __syncwarp();
    p.out.dtype == DType::kFloat16 ? fill<half>(*slabs_, values) : fill<bfloat16>(*slabs_, values);
    __syncwarp();
    copy_out(p, *slabs_, row, column);
  }

  // Shared memory must outlive the copies that read it.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ void wait_for_free_slab() const {
    count_ == 1 ? cute::tma_store_wait<0>() : cute::tma_store_wait<1>();
    __syncwarp();
  }

  template <class T>
  __device__ __forceinline__ static void fill(Slab& slab, const float (&values)[Slab::kValues]) {
#pragma unroll
    for (int i = 0; i < Slab::kValues; i += 8) {
      const auto pair = [&](int j) { return round_pair<T>(values[i + j], values[i + j + 1]); };
      uint4& piece = slab.swizzled(lane() % 16, i / 4 + lane() / 16);
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                    reinterpret_cast<cute::uint128_t&>(piece));
    }
  }

  __device__ static void copy_out(const MatmulParams& p, Slab& slab, int row, int column) {
#pragma unroll 4
    for (int i = 0; i < Slab::kRows; ++i) {
      const uint32_t pair = reinterpret_cast<uint32_t*>(&slab.swizzled(i, lane() / 4))[lane() % 4];
      store_rounded_pair(p, row + i, column + 2 * lane(), pair);
    }
  }

  Slab* slabs_;
  int count_;
  int next_ = 0;
};

}  // namespace jq::cuda

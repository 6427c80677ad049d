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
  // Without a `map`, the warp writes each slab out itself.
  __device__ OutputStage(Slab* slabs, int count, const CUtensorMap* map)
      : slabs_(slabs), count_(count), map_(map) {}

  // `values` are in the order of wgmma's sums.
  __device__ __forceinline__ void store(const MatmulParams& p, int row, int column,
                                        const float (&values)[Slab::kValues]) {
    Slab& slab = slabs_[next_];
    next_ = next_ + 1 == count_ ? 0 : next_ + 1;
    wait_for_free_slab();
    p.out.dtype == DType::kFloat16 ? fill<half>(slab, values) : fill<bfloat16>(slab, values);
    cute::tma_store_fence();
    __syncwarp();
    if (!map_) {
      copy_out(p, slab, row, column);
    } else if (lane() == 0) {
      cute::SM90_TMA_STORE_3D::copy(map_, &slab, column, row, 0);
      cute::tma_store_arrive();
    }
  }

  // Shared memory must outlive the copies that read it.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ void wait_for_free_slab() const {
    switch (count_) {
      case 1: cute::tma_store_wait<0>(); break;
      case 2: cute::tma_store_wait<1>(); break;
      case 3: cute::tma_store_wait<2>(); break;
      default: cute::tma_store_wait<3>();
    }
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
  const CUtensorMap* map_;
  int next_ = 0;
};

}  // namespace jq::cuda

// The product of a row or two, whose weights go from memory straight to registers.
//
// A slab's blocks of K are dealt out to a few streams, which are read in turn. Each block is summed
// apart and the blocks are added in order, so the bits are those of multiply.h.
#pragma once

#include "cpu/kernels/slab.h"

namespace jq::cpu {
namespace {

constexpr int kChunkBytes = 256;  // read from one stream before the next has its turn

// Widens a chunk of fp8 to what a float16 panel would hold.
void to_float16_panel(const std::byte* chunk, std::byte (&out)[2 * kChunkBytes], NanFinder& nans) {
  constexpr int kRunBytes = 2 * kPanelWidth;
  JQ_UNROLL for (int i = 0; i < kChunkBytes; i += sizeof(Ushorts)) {
    nans.see(chunk + i);
    const Ushorts codes = read<Ushorts>(chunk + i);
    std::byte* even = out + i + i / kRunBytes * kRunBytes;
    write(fp8_to_float16(Shorts(codes << 8)), even);
    write(fp8_to_float16(Shorts(codes)), even + kRunBytes);
  }
  asm("" : "+m"(out));  // float16 converts faster from memory than from a register
}

template <int kRows, class T>
class Streamer {
 public:
  explicit Streamer(const Slab& slab) : slab_(slab), chunks_(slab.depth / kChunkDepth) {}

  void run() {
    const int blocks = ceil_div(chunks_, kChunksInBlock);
    const int length = std::max(1, blocks / kStreams) * kChunksInBlock;  // of each stream
    memset(sums_, 0, blocks * sizeof(Sums));
    NanFinder nans;
    for (int first = 0; first < length; ++first) {
      // The end of a stream fetches the start of one in the next slab.
      const bool ends = (length - first) * kChunkBytes <= kStreamLead;
      const int lead = kStreamLead + (ends ? (chunks_ - length) * kChunkBytes : 0);
      for (int chunk = first; chunk < chunks_; chunk += length) {
        const std::byte* b = slab_.b + chunk * kChunkBytes;
        JQ_UNROLL for (int line = 0; line < kChunkBytes; line += 64) {
          prefetch<Cache::kFirst>(b, lead + line);
        }
        if constexpr (kIsFp8) {
          alignas(64) std::byte halves[2 * kChunkBytes];
          to_float16_panel(b, halves, nans);
          add_chunk(halves, chunk);
        } else {
          add_chunk(b, chunk);
        }
      }
    }
    for (int block = 0; block < blocks; ++block) {
      JQ_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, vector = i % kVectors;
        add_to_totals(slab_, row, vector * kLanes, sums_[block][row][vector], block);
      }
    }
    if (kIsFp8 && nans.found()) spread_nans(slab_);
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;
  using R = Run<std::conditional_t<kIsFp8, Float16, T>>;
  static constexpr int kVectors = kPanelWidth / kLanes;
  static constexpr int kChunkDepth = kChunkBytes / kPanelWidth / sizeof(T);
  static constexpr int kChunksInBlock = kScaleBlock / kChunkDepth;
  static constexpr int kRuns = kChunkDepth / R::kLength, kWords = kRuns * R::kSteps;  // in a chunk
  using Vector = typename R::Vector;
  using Sums = Vector[kRows][kVectors];

  void add_chunk(const std::byte* b, size_t chunk) {
    const auto* a = reinterpret_cast<const typename R::Word*>(slab_.a) + chunk * kWords;
    Vector values[kRows][kWords];
    JQ_UNROLL for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL for (int i = 0; i < kWords; ++i) values[row][i] =
          splat(a[row * chunks_ * kWords + i]);
    }
    Sums& sums = sums_[chunk / kChunksInBlock];
    JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
      Vector weights[kWords];
      JQ_UNROLL for (int word = 0; word < kWords; ++word) {
        weights[word] = R(b, word / R::kSteps, i / 2).steps[word % R::kSteps][i % 2];
      }
      JQ_UNROLL for (int row = 0; row < kRows; ++row) {
        Vector sum = sums[row][i];
        JQ_UNROLL for (int word = 0; word < kWords; ++word) {
          sum = multiply_add(values[row][word], weights[word], sum);
        }
        sums[row][i] = sum;
      }
    }
  }

  const Slab slab_;
  const int chunks_;
  Sums sums_[kStreamedSlabDepth / kScaleBlock];
};

JQ_KERNEL void stream(const Slab& slab) {
  static_assert(kStreamedRows == 2);
  with_weight_type(slab.b_dtype, [&]<class T>(T) {
    if (slab.rows == 2) return Streamer<2, T>(slab).run();
    Streamer<1, T>(slab).run();
  });
}

}  // namespace
}  // namespace jq::cpu

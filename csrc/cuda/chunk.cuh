// Eight consecutive elements of a row: what one thread moves with one instruction.
#pragma once

#include "cuda/floats.cuh"

namespace jq::cuda {

inline constexpr int kChunk = 8;

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Chunk {
  static constexpr int kWords = kChunk * sizeof(T) / 4;
  uint32_t words[kWords];
};

using Codes = Chunk<uint8_t>;

struct Floats {
  float values[kChunk];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <class T>
__device__ __forceinline__ Floats widen(const Chunk<T>& chunk) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<Floats>(chunk);
  } else {
    Floats floats;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const float2 pair = widen_pair<T>(chunk.words[i]);
      floats[2 * i] = pair.x;
      floats[2 * i + 1] = pair.y;
    }
    return floats;
  }
}

template <class T>
__device__ __forceinline__ Chunk<T> round_to(const Floats& floats) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<Chunk<T>>(floats);
  } else {
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      chunk.words[i] = round_pair<T>(floats[2 * i], floats[2 * i + 1]);
    }
    return chunk;
  }
}

// The place of a chunk in a row, of which only the columns `begin` to `end` may be touched.
// `kAligned` promises that every chunk is aligned, and wholly inside or wholly outside.
template <bool kAligned>
struct Window {
  int column, begin, end;

  __device__ bool any() const {
    return kAligned ? column < end : max(column, begin) < min(column + kChunk, end);
  }
  __device__ bool whole() const { return kAligned || (column >= begin && column + kChunk <= end); }
  __device__ bool has(int i) const { return column + i >= begin && column + i < end; }

  // Elements outside the window read as zero.
  template <class T>
  __device__ __forceinline__ Chunk<T> load(const T* row) const {
    const T* source = row + column;
    Chunk<T> chunk = {};
    if (!any()) return chunk;
    if (kAligned || (whole() && is_aligned(source, alignof(Chunk<T>)))) {
      chunk = *reinterpret_cast<const Chunk<T>*>(source);
    } else if (whole() && is_aligned(source, 4)) {
#pragma unroll
      for (int i = 0; i < chunk.kWords; ++i) {
        chunk.words[i] = reinterpret_cast<const uint32_t*>(source)[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const uint32_t bits = has(i) ? reinterpret_cast<const Bits<T>*>(source)[i] : 0;
        chunk.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
      }
    }
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Chunk<T>& chunk) const {
    T* target = row + column;
    if (!any()) return;
    if (kAligned || (whole() && is_aligned(target, alignof(Chunk<T>)))) {
      *reinterpret_cast<Chunk<T>*>(target) = chunk;
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const uint32_t bits = chunk.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
        if (has(i)) reinterpret_cast<Bits<T>*>(target)[i] = bits;
      }
    }
  }

 private:
  template <class T>
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
};

// Transposes the 8 x 8 bytes that a thread holds.
__device__ __forceinline__ void transpose(Codes (&rows)[kChunk]) {
  Codes columns[kChunk];
#pragma unroll
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    const int down = quadrant / 2, across = quadrant % 2;
    const auto word = [&](int row) { return rows[4 * down + row].words[across]; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t upper = __byte_perm(word(0), word(1), pair ? 0x7362 : 0x5140);
      const uint32_t lower = __byte_perm(word(2), word(3), pair ? 0x7362 : 0x5140);
      columns[4 * across + 2 * pair].words[down] = __byte_perm(upper, lower, 0x5410);
      columns[4 * across + 2 * pair + 1].words[down] = __byte_perm(upper, lower, 0x7632);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) rows[i] = columns[i];
}

}  // namespace jq::cuda

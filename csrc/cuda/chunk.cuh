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

// Stops the compiler from keeping widened copies of the chunks, which take twice the registers.
template <class T, int kCount>
__device__ __forceinline__ void keep_packed(Chunk<T> (&chunks)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int j = 0; j < Chunk<T>::kWords; ++j) asm volatile("" : "+r"(chunks[i].words[j]));
  }
}

template <class T>
using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

// Calls `visit` with the widest type through which a chunk at `pointer` can be moved.
template <class T, bool kAligned, class Visit>
__device__ __forceinline__ void with_widest_unit(const T* pointer, Visit visit) {
  if (kAligned || is_aligned(pointer, alignof(Chunk<T>))) {
    visit(Chunk<T>{});
  } else if (sizeof(T) == 4 || is_aligned(pointer, 4)) {
    visit(uint32_t{});
  } else {
    visit(Bits<T>{});
  }
}

template <class Unit, class T>
struct Units {
  Unit units[sizeof(Chunk<T>) / sizeof(Unit)];
};

template <class Unit, class T>
__device__ __forceinline__ Chunk<T> load_whole(const T* source) {
  return bit_cast<Chunk<T>>(Units<Unit, T>(*reinterpret_cast<const Units<Unit, T>*>(source)));
}

template <class Unit, class T>
__device__ __forceinline__ void store_whole(T* target, const Chunk<T>& chunk) {
  *reinterpret_cast<Units<Unit, T>*>(target) = bit_cast<Units<Unit, T>>(chunk);
}

// The place of a chunk in a row, of which only the columns `begin` to `end` may be touched.
// `kAligned` promises that every chunk is aligned, and wholly inside or wholly outside.
template <bool kAligned>
struct Window {
  int column, begin, end;

  __device__ bool any() const {
    return kAligned ? column < end : max(column, begin) < min(column + kChunk, end);
  }
  __device__ bool whole() const {
    return kAligned ? any() : column >= begin && column + kChunk <= end;
  }
  __device__ bool has(int i) const { return column + i >= begin && column + i < end; }

  // Elements outside the window read as zero.
  template <class T>
  __device__ __forceinline__ Chunk<T> load(const T* row) const {
    Chunk<T> chunk = {};
    if (whole()) {
      with_widest_unit<T, kAligned>(
          row + column, [&]<class Unit>(Unit) { chunk = load_whole<Unit>(row + column); });
    } else if (any()) {
      chunk = load_part(row);
    }
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Chunk<T>& chunk) const {
    if (whole() && (kAligned || is_aligned(row + column, alignof(Chunk<T>)))) {
      store_whole<Chunk<T>>(row + column, chunk);
    } else if (any()) {
      store_part(row, chunk);
    }
  }

  template <class T>
  __device__ __forceinline__ Chunk<T> load_part(const T* row) const {
    Chunk<T> chunk = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t bits = has(i) ? reinterpret_cast<const Bits<T>*>(row + column)[i] : 0;
      chunk.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
    }
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ void clear_outside(Chunk<T>& chunk) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      constexpr uint32_t kOnes = Bits<T>(-1);
      if (!(kAligned ? any() : has(i)))
        chunk.words[i * sizeof(T) / 4] &= ~(kOnes << (i * sizeof(T) % 4 * 8));
    }
  }

  template <class T>
  __device__ __forceinline__ void store_part(T* row, const Chunk<T>& chunk) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t bits = chunk.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
      if (has(i)) reinterpret_cast<Bits<T>*>(row + column)[i] = bits;
    }
  }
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

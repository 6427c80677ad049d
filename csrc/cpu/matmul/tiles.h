// AMX's eight tile registers, each of 16 rows of 64 bytes. These are not the compiler's intrinsics,
// which take no template argument as a register, and in GCC 12 hide their reads from the optimiser.
#pragma once

#include <cstdint>

namespace jq::cpu::amx {

inline constexpr int kTileRows = 16, kTileRowBytes = 64;

// The shapes are state of the thread, which oneDNN and torch change too.
class Tiles {
 public:
  Tiles() { asm volatile("ldtilecfg %0" ::"m"(kShapes)); }
  Tiles(const Tiles&) = delete;
  ~Tiles() { asm volatile("tilerelease"); }

  template <int kTile>
  void load(const void* rows, int64_t stride) const {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
  }

  // For rows that should not push others out of the first-level cache.
  template <int kTile>
  void load_once(const void* rows, int64_t stride) const {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  void store(void* rows, int64_t stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
  }

  // int8 into int32, or bfloat16 into float32.
  template <bool kIntegers, int kSums, int kA, int kB>
  void multiply_add() const {
    if constexpr (kIntegers) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
    }
  }

 private:
  struct Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  static const Shapes kShapes;
};

inline constexpr Tiles::Shapes Tiles::kShapes = [] {
  Shapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = kTileRowBytes;
    shapes.rows[tile] = kTileRows;
  }
  return shapes;
}();

}  // namespace jq::cpu::amx

// The tiles that the Hopper kernel is compiled for.
//
// wgmma has 64 rows for each warpgroup, and a width that is free in steps of 16. The operand that
// lies along the width can therefore be fitted closely: to M, or to the last wave of tiles.
#pragma once

#include "cuda/matmul/plan.h"

namespace jq::cuda {

struct TileShape {
  int m, n;
  bool swap;

  constexpr int height() const { return swap ? n : m; }  // as wgmma sees them
  constexpr int width() const { return swap ? m : n; }

  // Small blocks share a multiprocessor, which also lets a kernel set up beside the one before it.
  constexpr int residents() const { return m * n <= 64 * 64 ? 2 : 1; }

  // A group's size is known only roughly, and experts give many tiles, so a close fit gains less.
  constexpr bool serves_experts() const {
    if (!swap) return m == 128 && n >= 128 && n % 64 == 0;
    return n == 64 ? m <= 32 : m <= 160 && m != 112;
  }

  // Each instance takes a second to compile, so the rarer products go without the rarer tiles.
  constexpr bool is_compiled(Math math, int parts, ProductKind kind) const {
    if (kind == ProductKind::kSegmented) return !swap && serves_experts();
    if (kind == ProductKind::kRagged && !serves_experts()) return false;
    const bool odd_width = width() > 80 && width() % 32;
    if (math == Math::kFp8Block && swap) return width() <= 176;
    if (parts > 1 && odd_width && (!swap || math == Math::kFp8Fast)) return false;
    return math != Math::kFp8Fast || swap || width() <= 80;
  }
};

// Of a tile of the output in shared memory. The padding puts the same column of neighbouring rows
// in different banks.
JQ_INLINE constexpr int staged_row_bytes(int columns, int element_bytes) {
  return columns * element_bytes + 16;
}

// A block that quantises its own rows does it with as many warps as its tile has room for rows, and
// each warp holds this many values.
inline constexpr int kQuantizingWarps = 16, kQuantizedByWarp = 1024;

// clang-format off
inline constexpr TileShape kTileShapes[] = {
    {16, 64, true},    {32, 64, true},    {48, 64, true},    {64, 64, true},    {80, 64, true},
    {128, 64, true},
    {16, 128, true},   {48, 128, true},   {64, 128, true},   {80, 128, true},   {96, 128, true},
    {112, 128, true},  {128, 128, true},  {144, 128, true},  {160, 128, true},  {176, 128, true},
    {192, 128, true},  {208, 128, true},  {224, 128, true},  {240, 128, true},  {256, 128, true},
    {64, 32, false},   {64, 48, false},   {64, 80, false},   {64, 112, false},
    {128, 80, false},  {128, 96, false},  {128, 112, false}, {128, 128, false}, {128, 144, false},
    {128, 160, false}, {128, 176, false}, {128, 192, false}, {128, 224, false}, {128, 256, false},
};
// clang-format on

}  // namespace jq::cuda

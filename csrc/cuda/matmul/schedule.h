// The tiles of a ragged product. One kernel lists them from the groups' sizes, and the product
// looks them up, so the host never learns a size.
#pragma once

#include <algorithm>

#include "core/types.h"

namespace jq::cuda {

// Tiles are numbered down a band of at most this many rows and then across it, so that the tiles
// in flight form a square, whose operands stay in L2.
inline constexpr int kBandRows = 2048;

struct Schedule {
  static constexpr int kLeastTileRows = 16;  // that `schedule_size` leaves room for

  // A band lies within one expert's group.
  struct alignas(16) Band {
    int expert, first_row, end_row;
    int tiles_above;
  };

  struct Slot {
    int expert, first_row, end_row;
    int across;
    bool fills_band;
  };

  int32_t* count;  // of tiles down the output
  Band* bands;     // for each of those, the band that it lies in
  int tile_rows;

  static Schedule in(int32_t* scratch) { return {scratch, reinterpret_cast<Band*>(scratch) + 1}; }

  // Every group may need a further tile for just one row.
  static int64_t most_tiles(int64_t rows, int64_t experts, int tile_rows) {
    const int64_t groups = rows < experts ? rows : experts;
    return groups + (rows - groups) / tile_rows;
  }

  // Tile `index` of an output that is `across` tiles wide. A band's rows are dealt out evenly, or
  // the blocks with its short tiles would run ahead of the others that read the same weights.
  JQ_INLINE Slot at(unsigned index, unsigned across) const {
    const Band band = bands[index / across];
    const unsigned rows = band.end_row - band.first_row;
    const unsigned height = ceil_div<unsigned>(rows, tile_rows), step = ceil_div(rows, height);
    const unsigned within = index - band.tiles_above * across, above = within % height * step;
    const int first_row = band.first_row + above;
    return {band.expert, first_row, first_row + int(std::min(step, rows - above)),
            int(within / height), height == 1};
  }

  JQ_INLINE bool uses(int expert) const {
    int low = 0;
    for (int high = *count; low < high;) {
      const int middle = low + (high - low) / 2;
      bands[middle].expert < expert ? low = middle + 1 : high = middle;
    }
    return low < *count && bands[low].expert == expert;
  }
};

}  // namespace jq::cuda

// The tiles of a ragged product. One kernel lists them from the groups' sizes, and the product
// looks them up, so the host never learns a size.
#pragma once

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
  };

  int32_t* count;  // of tiles down the output
  Band* bands;     // for each of those, the band that it lies in
  int tile_rows;

  static Schedule in(int32_t* scratch) { return {scratch, reinterpret_cast<Band*>(scratch) + 1}; }

  // Every group may end in a tile of one row.
  static int64_t most_tiles(int64_t rows, int64_t experts, int tile_rows) {
    const int64_t groups = rows < experts ? rows : experts;
    return groups + (rows - groups) / tile_rows;
  }

  // Tile `index` of an output that is `across` tiles wide.
  JQ_INLINE Slot at(unsigned index, unsigned across) const {
    const Band band = bands[index / across];
    const unsigned height = ceil_div<unsigned>(band.end_row - band.first_row, tile_rows);
    const unsigned within = index - band.tiles_above * across;
    const int first_row = band.first_row + within % height * tile_rows;
    const int rows = band.end_row - first_row;
    return {band.expert, first_row, first_row + (rows < tile_rows ? rows : tile_rows),
            int(within / height)};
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

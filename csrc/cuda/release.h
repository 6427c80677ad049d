#pragma once

#include <cstdint>

namespace jq::cuda {

// When a kernel lets the stream's next one start. Only Hopper overlaps kernels.
enum class Release : uint8_t {
  // XLA's fusions need this: a compiler may move their read-only loads above their wait.
  kAtEnd,
  // Once the previous kernel has finished. The next one may read what this one does not write.
  kAfterWait,
  // At once, so the next one may also overlap the previous one.
  kAtStart,
};

}  // namespace jq::cuda

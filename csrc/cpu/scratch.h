#pragma once

#include <cstddef>
#include <cstdint>

namespace jq::cpu {

// Uninitialised memory for one call, in `parts` that share no cache line. Up to a limit it is kept
// for later calls, since fresh pages can cost more than the product that fills them.
class Scratch {
 public:
  explicit Scratch(int64_t part_bytes, int parts = 1);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T = std::byte>
  T* part(int index = 0) const {
    return reinterpret_cast<T*>(data_ + index * stride_);
  }

 private:
  int64_t stride_, capacity_;
  std::byte* data_ = nullptr;
};

}  // namespace jq::cpu

// Asking for memory ahead of its use.
#pragma once

#include <cstdint>

namespace jq::cpu {

// A core reads memory fastest if it takes turns at this many places.
inline constexpr int kStreams = 4;

enum class Cache { kSecond = 2, kFirst = 3 };  // levels, as `__builtin_prefetch` numbers them

// The address may lie past the end of the array.
template <Cache kInto = Cache::kSecond>
void prefetch(const void* base, int64_t bytes_ahead = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, int(kInto));
  asm volatile("");  // or GCC drops the calls of a function that only prefetches
}

}  // namespace jq::cpu

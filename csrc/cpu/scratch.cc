#include "cpu/scratch.h"

#include <pthread.h>

#include <deque>
#include <mutex>
#include <new>

#include "core/types.h"

#if JQ_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace jq::cpu {
namespace {

constexpr int64_t kLine = 64;
constexpr size_t kMostBlocks = 32;
#if JQ_SANITIZE  // every part is fenced, and every block is new
constexpr int64_t kMostBytes = 0, kFence = kLine;
#else
constexpr int64_t kMostBytes = 128 << 20, kFence = 0;
#endif

struct Block {
  std::byte* data;
  int64_t capacity;
};

struct Spares {
  std::mutex mutex;
  std::deque<Block> blocks;  // oldest first
  int64_t bytes = 0;
};

// Never destroyed: a call may outlive the main thread. A fork may catch the mutex locked.
Spares* spares = new Spares;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { spares = new Spares; });

Block take(int64_t bytes) {
  {
    const std::lock_guard lock(spares->mutex);
    for (auto block = spares->blocks.end(); block != spares->blocks.begin();) {
      const Block found = *--block;
      if (found.capacity < bytes || found.capacity > 2 * bytes) continue;
      spares->blocks.erase(block);
      spares->bytes -= found.capacity;
      return found;
    }
  }
  return {static_cast<std::byte*>(operator new(bytes, std::align_val_t(kLine))), bytes};
}

void release(Block block) { operator delete(block.data, std::align_val_t(kLine)); }

void give_back(Block block) {
  if (block.capacity > kMostBytes) return release(block);
  const std::lock_guard lock(spares->mutex);
  try {
    spares->blocks.push_back(block);
  } catch (const std::bad_alloc&) {
    return release(block);
  }
  spares->bytes += block.capacity;
  while (spares->bytes > kMostBytes || spares->blocks.size() > kMostBlocks) {
    spares->bytes -= spares->blocks.front().capacity;
    release(spares->blocks.front());
    spares->blocks.pop_front();
  }
}

}  // namespace

Scratch::Scratch(int64_t part_bytes, int parts)
    : stride_(round_up(part_bytes, kLine) + kFence), capacity_(stride_ * parts) {
  if (capacity_ == 0) return;
  const Block block = take(capacity_);
  data_ = block.data;
  capacity_ = block.capacity;
#if JQ_SANITIZE
  for (int i = 0; i < parts; ++i) {
    ASAN_POISON_MEMORY_REGION(part(i) + part_bytes, stride_ - part_bytes);
  }
#endif
}

Scratch::~Scratch() {
  if (data_) give_back({data_, capacity_});
}

}  // namespace jq::cpu

#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

#include "cpu/kernels/kernels.h"

namespace jq::cpu::onednn {

// A primitive holds no weight, so all weights with the same K share theirs.
struct CacheKey {
  Form form;
  int64_t depth;
  int slab_depth, rows;

  bool operator==(const CacheKey&) const = default;

  bool differs_only_in_rows(CacheKey other) const {
    other.rows = rows;
    return other == *this;
  }
};

// Drops the least recently used entry. One that is dropped lives on in the calls that hold it.
template <class Value>
class PrimitiveCache {
 public:
  static constexpr size_t kMostEntries = 512;

  // Keeps at most `capacity` entries that differ from `key` only in their rows.
  template <class Make>
  std::shared_ptr<const Value> get(const CacheKey& key, int64_t capacity, Make make) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) {
      entries_.push_front({key, std::make_shared<const Value>(make())});
    } else {
      entries_.splice(entries_.begin(), entries_, found);
    }
    const std::shared_ptr<const Value> value = entries_.front().value;
    entries_.remove_if(
        [&](const Entry& entry) { return entry.key.differs_only_in_rows(key) && capacity-- <= 0; });
    if (entries_.size() > kMostEntries) entries_.pop_back();
    return value;
  }

  int64_t size() {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  struct Entry {
    CacheKey key;
    std::shared_ptr<const Value> value;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // newest first
};

}  // namespace jq::cpu::onednn

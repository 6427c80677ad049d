// One call of an operation, in a form that knows no framework.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/backend.h"

namespace jq {

// An empty array's other axes may have a product that does not fit. Every check refuses this one.
inline int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

// A borrowed array of any rank. `strides` counts elements, and is null for row-major order.
struct Array {
  void* data;
  DType dtype;
  std::span<const int64_t> shape;
  const int64_t* strides;

  int rank() const { return int(shape.size()); }

  // The size of the axis `back` places from the end; an axis that the array lacks has size 1.
  int64_t size_from_end(int back) const { return back < rank() ? shape[rank() - 1 - back] : 1; }

  int64_t columns() const { return size_from_end(0); }
  int64_t rows() const { return size_without_last(1); }
  int64_t matrices() const { return size_without_last(2); }
  int64_t size() const { return size_without_last(0); }

 private:
  int64_t size_without_last(int axes) const {
    int64_t size = 1;
    for (int axis = 0; axis < rank() - axes; ++axis) size = saturating_product(size, shape[axis]);
    return size;
  }
};

using Operand = std::optional<Array>;

class Options {
 public:
  using Value = std::variant<int64_t, double, std::string_view>;

  void add(std::string_view name, Value value) { entries_.emplace_back(name, value); }

  template <class T>
  Status read(std::string_view name, T& value) const {
    for (const auto& [key, entry] : entries_) {
      if (key != name || !std::holds_alternative<T>(entry)) continue;
      value = std::get<T>(entry);
      return {};
    }
    return invalid("option " + std::string(name) + " is missing or has the wrong type");
  }

 private:
  std::vector<std::pair<std::string_view, Value>> entries_;
};

struct Call {
  static constexpr int kMaxOperands = 16;

  // Inputs, then results, then scratch arrays, in the order that jaxquant/_ops declares.
  std::array<Operand, kMaxOperands> operands;
  Options options;
};

}  // namespace jq

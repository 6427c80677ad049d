// Cuts one array of bytes into scratch arrays. jaxquant/_ops/experts.py adds up the same parts.
#pragma once

#include "core/params/matmul.h"
#include "ops/checks.h"

namespace jq {

class Workspace {
 public:
  explicit Workspace(const Operand& bytes) : bytes_(bytes) {}

  // Every row is aligned for tensor cores.
  Matrix matrix(int64_t rows, int64_t columns, DType dtype) {
    const int64_t stride = round_up<int64_t>(columns, kOperandAlignment);
    return {take(saturating_product(rows, stride * size_of(dtype))), stride, dtype};
  }

  template <class T>
  T* vector(int64_t size) {
    return static_cast<T*>(take(saturating_product(size, sizeof(T))));
  }

  // No part may be used unless this passes.
  Status check() const {
    JQ_TRY(require(bytes_));
    JQ_TRY(check_dense(bytes_, {DType::kInt8}, bytes_->size()));
    JQ_REQUIRE(is_aligned(bytes_->data, kOperandAlignment), bytes_.error("is not aligned"));
    JQ_REQUIRE(used_ <= bytes_->size(),
               bytes_.error("must have " + std::to_string(used_) + " bytes"));
    return {};
  }

 private:
  static constexpr int64_t kPartAlignment = 256, kTooMany = int64_t{1} << 58;

  void* take(int64_t bytes) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(bytes_ ? bytes_->data : nullptr) + used_;
    used_ += round_up(std::min(bytes, kTooMany), kPartAlignment);
    return reinterpret_cast<void*>(start);
  }

  const Operand& bytes_;
  int64_t used_ = 0;
};

}  // namespace jq

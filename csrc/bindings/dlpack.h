// The DLPack adapter: runs an operation on the tensors of any framework that offers DLPack's C
// exchange interface, on that framework's current stream.
#pragma once

#include <dlpack/dlpack.h>

#include "bindings/bindings.h"

namespace jq {

class Bridge {
 public:
  explicit Bridge(nanobind::type_object tensor_type);

  // `operands` holds the inputs and then the outputs.
  void run(std::string_view name, const nanobind::tuple& operands,
           const nanobind::dict& options) const;

  // Points `array` at a tensor's memory. Its device must be `device`, if that is set, or becomes
  // it.
  void borrow(nanobind::handle tensor, std::optional<Array>& array,
              std::optional<DLDevice>& device) const;

  void launch(const Operation& operation, const Call& call, DLDevice device) const;

  const DLPackExchangeAPI& api() const { return *api_; }

 private:
  Status run_on_gpu(const Operation& operation, const Call& call, DLDevice device) const;

  nanobind::type_object tensor_type_;
  const DLPackExchangeAPI* api_;
};

const Operation& find_operation(std::string_view name);

// A call with these options and no operands yet. It borrows their strings.
Call with_options(const Operation& operation, const nanobind::dict& options);

void bind_replay(nanobind::module_& module);

}  // namespace jq

#pragma once

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include "ops/operation.h"

namespace jq {

namespace nb = nanobind;

nb::dict xla_handlers(const Operation& operation);  // by platform
nb::dict xla_sequence_handlers();
void bind_dlpack(nb::module_& module);

// An unknown option is refused, since it may come from a later release and change the result.
inline Status set_option(const Operation& operation, std::string_view name,
                         std::optional<OptionValue> value, Call& call) {
  for (size_t i = 0; i < operation.options.size(); ++i) {
    const auto& [declared, fallback] = operation.options[i];
    if (declared != name) continue;
    JQ_REQUIRE(value && value->index() == fallback.index(),
               std::string(name) + " has the wrong type");
    call.options[i] = value;
    return {};
  }
  return invalid("unknown option " + std::string(name));
}

inline Status with_name(const Operation& operation, Status status) {
  if (!status.ok()) {
    status.message = "jaxquant " + std::string(operation.name) + ": " + status.message;
  }
  return status;
}

// Runs an operation; no exception may cross into XLA.
inline Status run(const Operation& operation, const Call& call, const Backend& backend) {
  try {
    return with_name(operation, operation.run(call, backend));
  } catch (const std::bad_alloc&) {
    return with_name(operation, failed("out of host memory"));
  } catch (const std::exception& error) {
    return with_name(operation, failed(error.what()));
  }
}

inline void raise_if_error(const Status& status) {
  if (status.code == Status::kInvalid) throw nb::value_error(status.message.c_str());
  if (status.code == Status::kFailed) throw std::runtime_error(status.message);
}

}  // namespace jq

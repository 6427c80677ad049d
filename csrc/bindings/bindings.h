#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <new>

#include "ops/operations.h"

namespace jq {

void bind_xla(nanobind::module_& module);
void bind_dlpack(nanobind::module_& module);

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
  if (status.code == Status::kInvalid) throw nanobind::value_error(status.message.c_str());
  if (status.code == Status::kFailed) throw std::runtime_error(status.message);
}

}  // namespace jq

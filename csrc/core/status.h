#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace jq {

// The outcome of a call. `kInvalid` blames the arguments and `kFailed` the machine.
struct [[nodiscard]] Status {
  enum Code { kOk, kInvalid, kFailed };

  Code code = kOk;
  std::string message;

  bool ok() const { return code == kOk; }
};

inline Status invalid(std::string message) { return {Status::kInvalid, std::move(message)}; }
inline Status failed(std::string message) { return {Status::kFailed, std::move(message)}; }

// Ends a dispatch that found no case for its value. The bindings turn this into a failed status.
[[noreturn, gnu::cold]] inline void no_kernel_for(const char* what) {
  throw std::logic_error(std::string("there is no kernel for this ") + what);
}

}  // namespace jq

#define JQ_TRY(expression)                                                  \
  do {                                                                      \
    if (::jq::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

#define JQ_REQUIRE(condition, message)               \
  do {                                               \
    if (!(condition)) return ::jq::invalid(message); \
  } while (false)

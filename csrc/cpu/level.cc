#include "cpu/level.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/matmul/onednn.h"
#include "cpu/threads.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jq::cpu {
namespace {

constexpr const char* kVariable = "JAXQUANT_CPU_LEVEL";
constexpr std::string_view kNames[] = {"portable",    "avx2",        "avx_vnni",
                                       "avx512_vnni", "avx512_bf16", "amx"};

bool has_avx2() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
#else
  return false;
#endif
}

Level best_level(Level limit) {
  if (limit == Level::kPortable || !has_avx2()) return Level::kPortable;
#if JQ_WITH_ONEDNN
  if (limit > Level::kAvx2) return onednn::start(limit);
#endif
  return Level::kAvx2;
}

struct Choice {
  Level level;
  Status status;
};

Choice choose() {
  const char* name = std::getenv(kVariable);
  if (!name || !*name) return {best_level(Level::kAmx), {}};
  const auto found = std::ranges::find(kNames, name);
  if (found != std::end(kNames)) return {best_level(Level(found - kNames)), {}};
  std::string message = std::string(kVariable) + " is '" + name + "', but must be one of ";
  for (const std::string_view each : kNames) message.append(each).append(", ");
  return {Level::kPortable, invalid(message + "or unset")};
}

const Choice& choice() {
  static const Choice& chosen = *new Choice(choose());
  return chosen;
}

}  // namespace

Level level() { return choice().level; }

Status check_level() { return choice().status; }

const Kernels& kernels() {
#if JQ_WITH_ONEDNN
  if (level() >= Level::kAvx512Vnni) return kAvx512Kernels;
#endif
#ifdef __x86_64__
  if (level() >= Level::kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

std::vector<std::string> level_names() { return {kNames, kNames + int(level()) + 1}; }

std::string describe() {
  if (!check_level().ok()) return "none: " + check_level().message;
  std::string text = level_names().back();
  text += level() == Level::kPortable    ? " (generic vector kernels"
          : level() < Level::kAvx512Vnni ? " (AVX2 kernels"
          : level() < Level::kAmx        ? " (AVX-512 kernels"
                                         : " (AVX-512 and AMX kernels";
#if JQ_WITH_ONEDNN
  if (level() > Level::kAvx2) {
    text += ", and oneDNN " + onednn::version() + " for ";
    text += level() == Level::kAvxVnni ? "int8 products" : "products";
  }
#else
  text += "; built without oneDNN";
#endif
  const int threads = most_threads(Threading::kOwnPool);
  return text + "), " + std::to_string(threads) + (threads == 1 ? " thread" : " threads");
}

}  // namespace jq::cpu

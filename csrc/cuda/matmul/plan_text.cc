#include <algorithm>
#include <charconv>
#include <sstream>

#include "cuda/matmul/plan.h"

namespace jq::cuda {
namespace {

constexpr std::string_view kKernelNames[] = {"portable", "hopper"};

struct Field {
  std::string_view name;
  int MatmulPlan::* member;
};

constexpr Field kFields[] = {{"m", &MatmulPlan::m},
                             {"n", &MatmulPlan::n},
                             {"widen", &MatmulPlan::widen},
                             {"swap", &MatmulPlan::swap},
                             {"share_a", &MatmulPlan::share_a},
                             {"share_b", &MatmulPlan::share_b},
                             {"split", &MatmulPlan::split}};

Status parse_field(std::string_view word, MatmulPlan& plan) {
  const size_t equals = word.find('=');
  const auto field = std::ranges::find(kFields, word.substr(0, equals), &Field::name);
  JQ_REQUIRE(equals != word.npos && field != std::end(kFields), "the plan has an unknown field");
  uint16_t value;
  const auto [end, error] = std::from_chars(word.begin() + equals + 1, word.end(), value);
  JQ_REQUIRE(error == std::errc() && end == word.end(), "a field of the plan is no small number");
  plan.*field->member = value;
  return {};
}

}  // namespace

std::string to_text(const MatmulPlan& plan) {
  std::string text(kKernelNames[plan.kernel]);
  for (const auto& [name, member] : kFields) {
    if (plan.*member == MatmulPlan{}.*member) continue;
    text += " " + std::string(name) + "=" + std::to_string(plan.*member);
  }
  return text;
}

Status parse_plan(std::string_view text, MatmulPlan& plan) {
  std::istringstream words{std::string(text)};
  std::string word;
  words >> word;
  const auto kernel = std::ranges::find(kKernelNames, word);
  JQ_REQUIRE(kernel != std::end(kKernelNames), "the plan names an unknown kernel");
  plan = {MatmulPlan::Kernel(kernel - kKernelNames)};
  while (words >> word) JQ_TRY(parse_field(word, plan));
  if (plan.kernel == MatmulPlan::kPortable && !plan.m && !plan.n) plan.m = plan.n = 128;
  return {};
}

}  // namespace jq::cuda

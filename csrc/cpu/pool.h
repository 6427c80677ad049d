// The process's own worker threads, which start when they are first needed.
#pragma once

#include <functional>

namespace jq::cpu {

// Calls `member(0)` on this thread, and invites workers to call it with the other numbers below
// `size`. A worker that has not begun when `member(0)` returns is not waited for, so that call must
// be able to do all the work. Callers take turns.
void run_in_pool(int size, const std::function<void(int)>& member);

}  // namespace jq::cpu

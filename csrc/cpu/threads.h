// Spreads a call's tasks over threads.
#pragma once

#include <cstdint>
#include <functional>

namespace jq::cpu {

// torch's OpenMP threads spin between its operators, and would fight any others for the cores. XLA
// calls from many threads, and OpenMP would start a whole team for each. `kNone` is for work that
// is itself a task.
enum class Threading : uint8_t { kOpenMp, kOwnPool, kNone };

// No more than OMP_NUM_THREADS, or than the cores that the caller may run on.
int most_threads(Threading threading);

// The threads that one piece of work deserves. Small work stays on the calling thread.
class Team {
 public:
  // `nanoseconds` is roughly what one thread would take.
  Team(Threading threading, double nanoseconds);

  int size() const { return size_; }

  // Calls `work(task, member)` for each task. Each member starts on a stretch of consecutive tasks,
  // and then helps the others. Subnormals are kept and rounding is to nearest, in every thread.
  void run(int64_t tasks, const std::function<void(int64_t, int)>& work) const;

 private:
  Threading threading_;
  int size_;
};

// Calls `member(0)` on this thread, and invites the process's own workers to take the other numbers
// below `size`. A worker that has not begun when `member(0)` returns is not waited for, so that
// call must be able to do all the work. Callers take turns.
void run_in_pool(int size, const std::function<void(int)>& member);

}  // namespace jq::cpu

#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <climits>
#include <cstdlib>
#include <exception>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jq::cpu {
namespace {

constexpr double kNanosecondsPerThread = 10'000;  // less does not repay waking one

// XLA's threads flush subnormals. A result must not depend on which thread took a task.
class DefaultArithmetic {
#ifdef __x86_64__
 public:
  DefaultArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

int threads_asked_for() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  const long count = text ? std::strtol(text, nullptr, 10) : 0;
  return count > 0 && count < INT_MAX ? count : INT_MAX;
}

#ifdef _OPENMP
// OpenMP would wait for ever, in a forked child, for the threads of the parent.
bool forked = false;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif

void run_members(Threading threading, int size, const std::function<void(int)>& member) {
#ifdef _OPENMP
  if (threading == Threading::kOpenMp && !forked) {
    // The team keeps its size: OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel
    if (omp_get_thread_num() < size) member(omp_get_thread_num());
    return;
  }
#endif
  run_in_pool(size, member);
}

struct alignas(64) Stretch {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

int most_threads(Threading threading) {
  if (threading == Threading::kNone) return 1;
#ifdef _OPENMP
  if (threading == Threading::kOpenMp) return std::min(omp_get_max_threads(), omp_get_num_procs());
#endif
  static const int asked = threads_asked_for();
  return std::min(asked, usable_cores());
}

Team::Team(Threading threading, double nanoseconds) : threading_(threading), size_(1) {
  const double wanted = nanoseconds / kNanosecondsPerThread;
  if (wanted >= 2) size_ = int(std::min<double>(wanted, most_threads(threading)));
}

void Team::run(int64_t tasks, const std::function<void(int64_t, int)>& work) const {
  const int size = int(std::min<int64_t>(size_, tasks));
  if (size <= 1) {
    const DefaultArithmetic arithmetic;
    for (int64_t task = 0; task < tasks; ++task) work(task, 0);
    return;
  }

  std::vector<Stretch> stretches(size);
  for (int i = 0; i < size; ++i) {
    stretches[i].next = tasks * i / size;
    stretches[i].end = tasks * (i + 1) / size;
  }
  std::atomic_flag has_failed;
  std::exception_ptr failure;
  run_members(threading_, size, [&](int member) {
    const DefaultArithmetic arithmetic;
    try {
      for (int i = 0; i < size; ++i) {
        Stretch& stretch = stretches[(member + i) % size];
        if (stretch.next.load(std::memory_order_relaxed) >= stretch.end) continue;
        for (int64_t task; (task = stretch.next++) < stretch.end;) work(task, member);
      }
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace jq::cpu

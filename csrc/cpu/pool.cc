// The process's own worker threads, which start when they are first needed.
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "cpu/threads.h"

namespace jq::cpu {
namespace {

// Spans the gap between one layer and the next, and is short beside anyone else's use of the core.
constexpr std::chrono::microseconds kSpinTime(200);

constexpr int kNoCore = -1;

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// Gives `thread` the cores of the calling thread, but for one. A failure costs only time.
void share_cores(pthread_t thread, int excluded) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return;
  if (excluded != kNoCore) CPU_CLR(excluded, &cores);
  pthread_setaffinity_np(thread, sizeof(cores), &cores);
}
#else
int current_core() { return kNoCore; }
void share_cores(pthread_t, int) {}
#endif

class alignas(64) Worker {
 public:
  explicit Worker(int number) {
    std::thread thread([this, number] { serve(number); });
    thread_ = thread.native_handle();
#ifdef __linux__
    pthread_setname_np(thread_, "jaxquant");
#endif
    thread.detach();
  }

  // If no core is idle at that instant, as when XLA's threads spin, Linux wakes a thread on its
  // waker's core, and leaves the two to take turns there for milliseconds.
  void invite(const std::function<void(int)>& member, int callers_core) {
    if (sleepers_ > 0 || core_ == callers_core) keep_off(callers_core);
    member_ = &member;
    announce(kInvited);
  }

  // Withdraws the invitation, or waits for the work that was begun.
  void dismiss() {
    State invited = kInvited;
    if (state_.compare_exchange_strong(invited, kIdle) || spin_until(kIdle)) return;
    keep_off(kNoCore);  // it may be waiting for a core, and the caller's is about to be free
    sleep_until(kIdle);
  }

 private:
  enum State { kIdle, kInvited, kWorking };

  void announce(State state) {
    state_ = state;
    if (sleepers_ == 0) return;
    mutex_.lock();  // after which the sleeper has seen the state, or is waiting
    mutex_.unlock();
    changed_.notify_all();
  }

  void keep_off(int core) {
    if (std::exchange(kept_off_, core) != core) share_cores(thread_, core);
  }

  bool spin_until(State state) const {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 32; ++i) {
        if (state_ == state) return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  void sleep_until(State state) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, [&] { return state_ == state; });
    --sleepers_;
  }

  [[noreturn]] void serve(int number) {
    while (true) {
      if (!spin_until(kInvited)) sleep_until(kInvited);
      core_ = current_core();
      State invited = kInvited;
      if (!state_.compare_exchange_strong(invited, kWorking)) continue;
      (*member_)(number);
      announce(kIdle);
    }
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<int> sleepers_ = 0;
  std::atomic<int> core_ = kNoCore;  // where it last ran
  int kept_off_ = kNoCore;
  pthread_t thread_;
  const std::function<void(int)>* member_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
};

struct Pool {
  std::mutex turn;
  std::deque<Worker> workers;
};

// Never destroyed, since its threads never end. A forked child has none of them, and starts afresh.
Pool* pool = new Pool;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

}  // namespace

void run_in_pool(int size, const std::function<void(int)>& member) {
  const std::lock_guard turn(pool->turn);
  std::deque<Worker>& workers = pool->workers;
  try {
    while (int(workers.size()) < size - 1) workers.emplace_back(int(workers.size()) + 1);
  } catch (const std::system_error&) {  // the system allows no more threads
    size = int(workers.size()) + 1;
  }
  const int core = current_core();
  for (int i = 0; i < size - 1; ++i) workers[i].invite(member, core);
  member(0);
  for (int i = 0; i < size - 1; ++i) workers[i].dismiss();
}

}  // namespace jq::cpu

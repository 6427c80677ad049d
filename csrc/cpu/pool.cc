#include "cpu/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace jq::cpu {
namespace {

// Spans the gap between one layer and the next, and is short beside anyone else's use of the core.
constexpr std::chrono::microseconds kSpinTime(200);

template <class Condition>
bool spin_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (condition()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class alignas(64) Worker {
 public:
  explicit Worker(int number) {
    std::thread thread([this, number] { serve(number); });
#ifdef __linux__
    pthread_setname_np(thread.native_handle(), "jaxquant");
#endif
    thread.detach();
  }

  void invite(const std::function<void(int)>& member) {
    member_ = &member;
    announce(kInvited);
  }

  // Withdraws the invitation, or waits for the work that was begun.
  void dismiss() {
    State invited = kInvited;
    if (!state_.compare_exchange_strong(invited, kIdle)) await(kIdle);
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

  void await(State state) {
    const auto reached = [&] { return state_ == state; };
    if (spin_until(reached)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, reached);
    --sleepers_;
  }

  [[noreturn]] void serve(int number) {
    while (true) {
      await(kInvited);
      State invited = kInvited;
      if (!state_.compare_exchange_strong(invited, kWorking)) continue;
      (*member_)(number);
      announce(kIdle);
    }
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<int> sleepers_ = 0;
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
  for (int i = 0; i < size - 1; ++i) workers[i].invite(member);
  member(0);
  for (int i = 0; i < size - 1; ++i) workers[i].dismiss();
}

}  // namespace jq::cpu

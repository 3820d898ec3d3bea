// The second pass has a thread only for its stack and its thread-local pass. The two never run at once.
#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include <quern/core/error.h>
#include <quern/core/scope_exit.h>
#include <quern/dist/interleave.h>

namespace quern::dist {
namespace {

class Pair {
 public:
  void run(int side, const std::function<void()>& pass) noexcept;
  void yield(int side);
  bool is_finished(int side) const { return finished_[side]; }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void await_turn(int side);
  void give_turn(int side);

  std::mutex mutex_;
  std::condition_variable turned_;
  int turn_ = 0;
  std::array<bool, 2> finished_{};
  std::exception_ptr error_;
};

thread_local std::pair<Pair*, int> running{};

void Pair::await_turn(int side) {
  std::unique_lock lock(mutex_);
  turned_.wait(lock, [&] { return turn_ == side; });
  require(!error_, "the other pass of this pair has failed");
}

void Pair::give_turn(int side) {
  const std::scoped_lock lock(mutex_);
  turn_ = side;
  turned_.notify_all();
}

void Pair::run(int side, const std::function<void()>& pass) noexcept {
  const Override current(running, {this, side});
  try {
    await_turn(side);
    pass();
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
  finished_[side] = true;
  give_turn(1 - side);
}

void Pair::yield(int side) {
  give_turn(1 - side);
  await_turn(side);
}

}  // namespace

void interleave(const std::function<void()>& first, const std::function<void()>& second) {
  Pair pair;
  std::thread other([&] { pair.run(1, second); });
  pair.run(0, first);
  other.join();
  pair.rethrow();
}

bool has_other_pass() { return running.first != nullptr && !running.first->is_finished(1 - running.second); }

void yield_to_other_pass() {
  if (has_other_pass()) running.first->yield(running.second);
}

}  // namespace quern::dist

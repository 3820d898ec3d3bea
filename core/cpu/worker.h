#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include <quern/core/runtime/backend.h>
#include <quern/core/runtime/first_error.h>

namespace quern::cpu {

/// A thread that runs work in order. It goes on after an error, so that nothing that waits for it hangs.
class Worker {
 public:
  explicit Worker(runtime::FirstError& error);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Blocks while the host is too far ahead, as a full CUDA queue does.
  void push(runtime::Work work);

 private:
  void serve(runtime::FirstError& error);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<runtime::Work> pending_;
  bool stopping_ = false;
  std::thread thread_;
};

/// How far a stream has got.
class Progress {
 public:
  void reach(runtime::Ticket ticket);
  void wait_for(runtime::Ticket ticket);

 private:
  std::mutex mutex_;
  std::condition_variable advanced_;
  runtime::Ticket reached_ = 0;
  std::multiset<runtime::Ticket> awaited_;  ///< so that a sleeper is woken once, and not by every launch
};

}  // namespace quern::cpu

#pragma once

#include <exception>
#include <mutex>
#include <utility>

namespace quern::runtime {

/// Carries an exception from queued work to the host thread.
class FirstError {
 public:
  void guard(const auto& work) noexcept {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  void rethrow() {
    const std::scoped_lock lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace quern::runtime

#pragma once

#include <exception>
#include <utility>

namespace quern {

/// Runs a function when the scope ends, however it ends. If the function throws while another exception is
/// unwinding, the earlier one goes on: it is the cause.
template <class F>
class ScopeExit {
 public:
  explicit ScopeExit(F function) : function_(std::move(function)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;

  ~ScopeExit() noexcept(false) {
    const bool unwinding = std::uncaught_exceptions() > exceptions_;
    try {
      function_();
    } catch (...) {
      if (!unwinding) throw;
    }
  }

 private:
  F function_;
  int exceptions_ = std::uncaught_exceptions();
};

/// Pops every item off `stack` and passes it to `action`, also those below one for which that throws.
template <class Stack, class Action>
void unwind(Stack& stack, const Action& action) {
  if (stack.empty()) return;
  const auto top = std::move(stack.back());
  stack.pop_back();
  const ScopeExit rest([&] { unwind(stack, action); });
  action(top);
}

/// Gives a variable another value until the scope ends.
template <class T>
class Override {
 public:
  Override(T& variable, std::type_identity_t<T> value)
      : variable_(variable), saved_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(saved_); }

 private:
  T& variable_;
  T saved_;
};

}  // namespace quern

#pragma once

#include <memory>

#include <quern/core/error.h>

namespace quern::nn {

/// A reference to a module or an optimizer, which throws where it would dangle.
template <class T>
class Borrowed {
 public:
  /// `name` is for the error, such as "the model of a Step".
  Borrowed(T& object, const char* name) : object_(&object), lifetime_(object.lifetime()), name_(name) {}

  bool is_alive() const { return !lifetime_.expired(); }
  void require_alive() const { require(is_alive(), "{} has been destroyed", name_); }
  T& operator*() const {
    require_alive();
    return *object_;
  }
  T* operator->() const { return &**this; }

 private:
  T* object_;
  std::weak_ptr<const void> lifetime_;
  const char* name_;
};

}  // namespace quern::nn

#pragma once

#include <vector>

#include <quern/core/scope_exit.h>
#include <quern/nn/borrowed.h>
#include <quern/nn/module.h>

namespace quern::nn {

/// The other models that a model's passes call, such as a teacher or an encoder that has its own optimizer.
class Outsiders {
 public:
  explicit Outsiders(const ModuleBase& model) : model_(&model) {}

  /// Notes, while the result lives, any more that they call.
  [[nodiscard]] Override<Outsiders*> watch() { return {watching(), this}; }
  /// Every module of those that still exist.
  std::vector<ModuleBase*> modules() const;

  static void note_call(ModuleBase& module);

 private:
  static Outsiders*& watching();

  const ModuleBase* model_;
  std::vector<Borrowed<ModuleBase>> roots_;
};

}  // namespace quern::nn

#pragma once

#include <string>
#include <vector>

#include <quern/core/scope_exit.h>
#include <quern/nn/borrowed.h>
#include <quern/nn/module.h>

namespace quern::nn {

/// What a model's passes use besides the model, such as a teacher or an encoder that has its own optimizer.
class Outsiders {
 public:
  explicit Outsiders(const ModuleBase& model) : model_(&model) {}

  /// Notes, while the result lives, what they use besides what they have before.
  [[nodiscard]] Override<Outsiders*> watch() { return {watching(), this}; }
  /// Every module of each other model that they have called, and that still exists.
  std::vector<ModuleBase*> modules() const;
  /// The name of a parameter from outside that they may have given a gradient; empty if there is none.
  const std::string& trained() const { return trained_; }

  static void note_call(ModuleBase& module);
  static void note_read(const Parameter& parameter);

 private:
  static Outsiders*& watching();

  const ModuleBase* model_;
  std::vector<Borrowed<ModuleBase>> roots_;
  std::string trained_;
};

}  // namespace quern::nn

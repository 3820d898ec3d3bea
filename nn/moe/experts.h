#pragma once

#include <quern/nn/module.h>

namespace quern::nn {

/// A bank of gated feed-forward experts. For x[tokens, width], i32 chosen[tokens, k] and f32 weights[tokens, k] it
/// gives each token's weighted sum over its chosen experts. Route however you like: expert parallelism and its overlap
/// attach to this module's hooks.
class Experts final : public ModuleOf<Tensor(const Tensor& x, const Tensor& chosen, const Tensor& weights)> {
 public:
  struct Names {
    std::string gate = "gate_proj";
    std::string up = "up_proj";
    std::string down = "down_proj";
  };

  Experts(int64_t count, int64_t width, int64_t hidden_width, const Init& init, const Names& names);
  Experts(int64_t count, int64_t width, int64_t hidden_width, const Init& init = Init::normal(0.02))
      : Experts(count, width, hidden_width, init, Names()) {}

  int64_t count() const { return std::ssize(experts_); }
  /// Its gate, up and down.
  const Parameters& parameters_of(int64_t expert) const { return experts_[expert]; }

  /// From now on only `count` experts are used, and `chosen` counts from `first`; a negative id chooses none.
  void restrict_to(int64_t first, int64_t count);

 private:
  Tensor forward(const Tensor& x, const Tensor& chosen, const Tensor& weights) override;

  std::vector<Parameters> experts_;
  std::span<const Parameters> active_;
};

}  // namespace quern::nn

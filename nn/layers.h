#pragma once

#include <optional>

#include <quern/autograd/fused.h>
#include <quern/nn/lora/adapters.h>
#include <quern/nn/module.h>

namespace quern::nn {

struct LinearSpec {
  bool bias = true;
  std::optional<Init> init;  ///< of the weight; by default uniform within 1 / sqrt(in). A bias starts at 0
  bool transposed = false;   ///< keep the weight as [in, out], as GPT-2's files do
};

/// Projections of one input that keep their own names, such as q_proj, k_proj and v_proj, and run as one product.
/// It is no module: its parameters are its owner's.
class JointLinear {
 public:
  struct Part {
    std::string prefix;  ///< of "weight" and "bias"
    int64_t out = 0;
  };

  JointLinear(ModuleBase& owner, int64_t in, const std::vector<Part>& parts, const LinearSpec& spec);
  JointLinear(const JointLinear&) = delete;
  JointLinear& operator=(const JointLinear&) = delete;

  /// Those of `model` and of every module below it, in the order of declaring.
  static std::vector<JointLinear*> all_in(ModuleBase& model);

  Tensor operator()(const Tensor& x, const Tensor& residual = {}) const;

  ModuleBase& owner() const { return owner_; }
  int64_t in() const { return in_; }
  const std::vector<Part>& parts() const { return parts_; }
  bool transposed() const { return transposed_; }
  const Parameters& weights() const { return weights_; }
  const Parameters& biases() const { return biases_; }

  /// See apply_lora.
  const Adapters& adapters() const { return adapters_; }
  void set_adapters(Adapters adapters) { adapters_ = std::move(adapters); }

 private:
  ModuleBase& owner_;
  int64_t in_;
  std::vector<Part> parts_;
  bool transposed_;
  Parameters weights_;
  Parameters biases_;
  Adapters adapters_;
  std::shared_ptr<JointLinear> self_{std::make_shared<char>(), this};  ///< owns nothing, and expires with this
};

/// A layer whose result has a residual added to it, if one is given, inside its last kernel.
class ResidualModule : public ModuleOf<Tensor(const Tensor& x, const Tensor& residual)> {
 public:
  using ModuleOf::operator();
  Tensor operator()(const Tensor& x) { return (*this)(x, {}); }
};

class Linear final : public ResidualModule {
 public:
  Linear(int64_t in, int64_t out, const LinearSpec& spec = {});

  Parameter weight() const { return product_.weights().front(); }
  Parameter bias() const { return product_.biases().empty() ? Parameter() : product_.biases().front(); }

 private:
  Tensor forward(const Tensor& x, const Tensor& residual) override { return product_(x, residual); }

  JointLinear product_;
};

class Embedding final : public Module {
 public:
  /// Lookups of `init.zero_row`, the padding token, give it no gradient.
  Embedding(int64_t count, int64_t width, const Init& init = Init::normal(1));

  const Parameter& weight() const { return weight_; }

 private:
  Tensor forward(const Tensor& ids) override;

  Parameter weight_;
  int64_t padding_;
};

class Norm : public Module {
 public:
  /// Names the weight that will multiply the result, which saves FP8 a pass; see `rms_norm`.
  void feed(const Parameter& weight) { next_ = weight; }

 protected:
  const Parameter& next() const { return next_; }

 private:
  Parameter next_;
};

class RmsNorm final : public Norm {
 public:
  explicit RmsNorm(int64_t width, double eps = 1e-6);

 private:
  Tensor forward(const Tensor& x) override { return rms_norm(x, weight_, eps_, next()); }

  Parameter weight_;
  double eps_;
};

class LayerNorm final : public Norm {
 public:
  explicit LayerNorm(int64_t width, double eps = 1e-5);

 private:
  Tensor forward(const Tensor& x) override { return layer_norm(x, weight_, bias_, eps_, next()); }

  Parameter weight_;
  Parameter bias_;
  double eps_;
};

/// A language model's last layer. Gives the summed cross-entropy, or the logits if the targets are absent.
class LanguageHead final : public ModuleOf<Tensor(const Tensor& x, const Tensor& targets)> {
 public:
  LanguageHead(int64_t vocabulary, int64_t width, const Init& init);
  explicit LanguageHead(const Embedding& tied_to);

 private:
  Tensor forward(const Tensor& x, const Tensor& targets) override;

  Parameter weight_;
};

}  // namespace quern::nn

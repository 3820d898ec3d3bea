// Small models, and data for them. 24 samples divide among 2, 3, 4 or 8 ranks.
#pragma once

#include <quern/nn/layers.h>

#include "rig.h"

namespace quern::testing {

constexpr int64_t samples = 24;
constexpr int64_t toy_width = 10;

/// `keys` are members of a JSON object, and win over the small sizes that it otherwise has.
MakeModel decoder(const std::string& model_type, const std::string& keys = "");
/// With tied embeddings, dropout in attention, and 4 experts that are balanced by an auxiliary loss.
MakeModel mixture(const std::string& keys = "");
/// Some targets are not scored, and more in some samples and steps than in others.
nn::Batch tokens(int64_t step);

/// A residual layer on [samples, width].
class Layer final : public nn::Module {
 public:
  explicit Layer(int64_t width = toy_width) : linear_(add<nn::Linear>("linear", width, width)) { declare_capturable(); }

 private:
  Tensor forward(const Tensor& x) override { return x + tanh(linear_(x)); }

  nn::Linear& linear_;
};

/// A regression whose test adds the children and says how to `predict`.
class Scripted final : public nn::Model {
 public:
  Scripted() { declare_capturable(); }

  std::function<Tensor(const Tensor&)> predict;

 private:
  Tensor forward(const nn::Batch& batch) override { return sum(pow(predict(batch.inputs) - batch.targets, 2)) * 0.05; }
};

/// "layers.0" and so on in a row, after a "gain" that the root itself owns.
std::unique_ptr<Scripted> layers(int64_t depth, int64_t width = toy_width);
inline std::unique_ptr<nn::Model> two_layers() { return layers(2); }
nn::Batch points(int64_t step);

}  // namespace quern::testing

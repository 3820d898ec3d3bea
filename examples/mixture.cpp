// A mixture of experts with a router of its own, on four ranks: two 1F1B stages, each with its experts on two ranks.
// The model knows nothing of ranks, and yet one microbatch's all-to-all runs under another's work.
#include <quern/autograd/random.h>
#include <quern/dist/step.h>
#include <quern/nn/layers.h>
#include <quern/nn/moe/experts.h>

using namespace quern;

namespace {

constexpr int64_t width = 32;
constexpr int64_t experts = 4;

/// Sends each sample to its one likeliest expert.
class Switch : public nn::Module {
 public:
  Switch() { declare_capturable(); }

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor odds = softmax(router_(x));
    const Tensor chosen = argmax(odds, 1, /*keep_dim=*/true);
    return x + experts_(x, chosen, gather(odds, 1, chosen));
  }

  nn::Linear& router_ = add<nn::Linear>("router", width, experts);
  nn::Experts& experts_ = add<nn::Experts>("experts", experts, width, 2 * width);
};

class Mixture : public nn::Chain {
 public:
  Mixture() {
    declare_capturable();
    add_link({[this](const Tensor&, const nn::Batch& batch) { return in_(batch.inputs); }, {&in_}});
    for (Switch& layer : layers_)
      add_link({[&layer](const Tensor& x, const nn::Batch&) { return layer(x); }, {&layer}});
    add_link(
        {[this](const Tensor& x, const nn::Batch& batch) { return sum(pow(out_(x) - batch.targets, 2)); }, {&out_}});
  }

  Shape link_shape(const nn::Batch& batch) const override { return {batch.inputs.size(0), width}; }

 private:
  nn::Linear& in_ = add<nn::Linear>("in", 2, width);
  List<Switch> layers_ = add_list<Switch>("layers", 4);
  nn::Linear& out_ = add<nn::Linear>("out", width, 1);
};

}  // namespace

int main() {
  const dist::World world = dist::init();
  Mixture model;
  const auto layout = dist::fully_shard(model, world, {.pp = 2, .ep = 2});
  nn::AdamW optimizer(model.parameters(), {.lr = 3e-3, .max_grad_norm = 1});
  dist::Step step(model, optimizer, {.microbatches = 4});

  set_seed(layout->mesh().index(dist::Mesh::data_axes()));  // the stages of one pipeline need the same samples
  double loss = 0;
  for (int number = 1; number <= 100; ++number) {
    const Tensor x = randn({128, 2});
    loss = step({x, slice(x, 1, 0, 1) * slice(x, 1, 1, 2)}).loss();
    if (number % 25 == 0 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", number, loss);
  }
  return loss < 0.1 ? 0 : 1;  // always predicting zero would give 1
}

// A model of your own, sharded over however many ranks run it, with a hook that watches it also under a graph.
#include <atomic>

#include <quern/autograd/random.h>
#include <quern/dist/step.h>
#include <quern/nn/layers.h>

using namespace quern;

namespace {

class Gate : public nn::Module {
 public:
  explicit Gate(int64_t width) : proj_(add<nn::Linear>("proj", width, width)) { declare_capturable(); }

 private:
  Tensor forward(const Tensor& x) override { return x * sigmoid(proj_(x)); }
  nn::Linear& proj_;
};

class Regression : public nn::Model {
 public:
  Regression() { declare_capturable(); }

 private:
  Tensor forward(const nn::Batch& batch) override {
    Tensor x = in_(batch.inputs);
    for (Gate& layer : layers_) x = x + layer(x);
    return sum(pow(out_(x) - batch.targets, 2));
  }

  nn::Linear& in_ = add<nn::Linear>("in", 2, 32);
  List<Gate> layers_ = add_list<Gate>("layers", 3, 32);
  nn::Linear& out_ = add<nn::Linear>("out", 32, 1);
};

}  // namespace

int main() {
  const dist::World world = dist::init();
  Regression model;
  dist::fully_shard(model, world, {.units = "layers.*"});
  nn::AdamW optimizer(model.parameters(), {.lr = 1e-2, .max_grad_norm = 1});
  dist::Step step(model, optimizer, {.microbatches = 2});

  std::atomic<float> activity = 0;
  const auto watch = [&](nn::Call& call) {
    mean(abs(detach(call.outputs[0]))).when_ready([&](std::span<const float> value) { activity = value[0]; });
  };
  model.blocks().back()->add_hooks({.post_forward = watch, .capturable = true});

  set_seed(world.rank());
  double loss = 0;
  for (int number = 1; number <= 200; ++number) {
    const Tensor x = randn({64, 2});
    loss = step({x, slice(x, 1, 0, 1) * slice(x, 1, 1, 2)}).loss();
    if (number % 50 == 0 && world.rank() == 0)
      fmt::print("step {}: loss {:.4f}, activity {:.3f}\n", number, loss, activity.load());
  }
  return loss < 0.1 ? 0 : 1;  // always predicting zero would give 1
}

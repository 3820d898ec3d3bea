// All of `train`, with a model and a metric of its own:
//   mpirun -np 2 build/examples/own_model examples/own_model.yaml parallelism.pp=2
#include <atomic>

#include <quern/nn/layers.h>
#include <quern/trainers/command_line.h>
#include <quern/trainers/config/registry.h>
#include <quern/trainers/trainer.h>

using namespace quern;

namespace {

/// Adds a gated view of the token before.
class Glance : public nn::Module {
 public:
  explicit Glance(int64_t width)
      : gate_(add<nn::Linear>("gate", width, width)), value_(add<nn::Linear>("value", width, width)) {
    declare_capturable();
  }

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor before = concat({slice(x, 1, 0, 1), slice(x, 1, 0, x.size(1) - 1)}, 1);
    return x + sigmoid(gate_(x)) * value_(before);
  }

  nn::Linear& gate_;
  nn::Linear& value_;
};

class Glances : public nn::Chain {
 public:
  explicit Glances(const trainers::ModelKeys& keys) : width_(keys.get<int64_t>("width")) {
    declare_capturable();
    const auto vocabulary = keys.get<int64_t>("vocab_size");
    const auto depth = keys.get<int64_t>("depth");
    if (depth < 1 || width_ < 1) reject("model.depth and model.width must be at least 1");
    auto& embedding = add<nn::Embedding>("embedding", vocabulary, width_);
    add_link({[&embedding](const Tensor&, const nn::Batch& batch) { return embedding(batch.inputs); }, {&embedding}});
    for (Glance& layer : add_list<Glance>("layers", depth, width_))
      add_link({[&layer](const Tensor& x, const nn::Batch&) { return layer(x); }, {&layer}});
    auto& head = add<nn::LanguageHead>("head", vocabulary, width_, nn::Init::normal(0.02));
    add_link({[&head](const Tensor& x, const nn::Batch& batch) { return head(x, batch.targets); }, {&head}});
  }

  Shape link_shape(const nn::Batch& batch) const override { return batch.inputs.shape().inserted(-1, width_); }

 private:
  int64_t width_;
};

}  // namespace

int main(int argc, char** argv) {
  trainers::register_model("glances", {.defaults = {{"width", 64}, {"depth", 4}},
                                       .make = [](const auto& keys) { return std::make_unique<Glances>(keys); }});

  std::atomic<float> activity = -1;  // and stays so on the stages that lack the last block
  const auto watch = [&](nn::Call& call) {
    mean(abs(detach(call.outputs[0]))).when_ready([&](std::span<const float> value) { activity = value[0]; });
  };
  const auto on_start = [&](trainers::Trainer& trainer, int64_t /*step*/) {
    trainer.model().blocks().back()->add_hooks({.post_forward = watch, .capturable = true});
  };
  const auto on_log = [&](trainers::Trainer&, int64_t /*step*/) {
    std::map<std::string, double> metrics;
    if (activity >= 0) metrics["last_block/activity"] = activity;
    return metrics;
  };
  return trainers::run_command_line(argc, argv, {.on_start = on_start, .on_log = on_log});
}

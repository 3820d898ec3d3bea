// One rank strays in the middle of a step, while the others have hooks that wait for the device. Each case would hang.
#include <quern/dist/collectives.h>
#include <quern/nn/moe/experts.h>

#include "misuse.h"
#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

void wait_after(nn::ModuleBase& module) {
  module.add_hooks({.post_forward = [](nn::Call& call) {
    if (!call.failed) call.outputs[0].values();
  }});
}

using Straying = OnTwoRanks;

TEST_F(Straying, AtAUnit) {
  const auto run = [&](const std::function<Tensor(Layer&, const Tensor&)>& on_rank_1) {
    const MakeModel model = [&] {
      auto made = std::make_unique<Scripted>();
      const auto row = made->add_list<Layer>("layers", 2);
      wait_after(row[1]);
      made->predict = [&, row](const Tensor& x) { return row[1](rank == 1 ? on_rank_1(row[0], x) : row[0](x)); };
      return made;
    };
    Training(job(), model, {}).train_on(points(1));
  };
  const auto skip = [](Layer& /*layer*/, const Tensor& x) { return x; };
  const auto freeze = [](Layer& layer, const Tensor& x) {
    const NoGrad no_grad;
    return layer(x);
  };
  expect_refused({
      {"rank 0 calls layers.0, where rank 1 calls layers.1", [&] { run(skip); }},
      {"rank 0 calls layers.0, where rank 1 calls layers.0 without gradients", [&] { run(freeze); }},
  });
}

TEST_F(Straying, AtSpreadExperts) {
  using Use = std::function<Tensor(nn::Experts&, const Tensor&)>;
  const Use plain = [](nn::Experts& experts, const Tensor& x) {
    return experts(x, Tensor::zeros({x.size(0), 1}, DType::i32), Tensor::full({x.size(0), 1}, 1));
  };
  const auto run = [&](const Use& on_rank_1) {
    const MakeModel model = [&] {
      auto made = std::make_unique<Scripted>();
      auto& first = made->add<Layer>("first");
      auto& experts = made->add<nn::Experts>("experts", 2, toy_width, 6);
      wait_after(experts);
      made->predict = [&](const Tensor& x) {
        const Tensor h = first(x);
        return h + sum((rank == 1 ? on_rank_1 : plain)(experts, h));
      };
      return made;
    };
    Training(job(), model, {.shard = {.ep = 2}}).train_on(points(1));
  };
  const Use skip = [](nn::Experts& /*experts*/, const Tensor& x) { return x; };
  const Use fewer = [&](nn::Experts& experts, const Tensor& x) { return plain(experts, slice(x, 0, 0, 5)); };
  const Use discard = [&](nn::Experts& experts, const Tensor& x) { return detach(plain(experts, x)); };
  expect_refused({
      {"rank 0 starts all_to_all in module experts, where rank 1 returns from the root", [&] { run(skip); }},
      {"in module experts with f32[7, 10], where rank 1 starts all_to_all in module experts with f32[3, 10]",
       [&] { run(fewer); }},
      {"rank 0 starts all_to_all in module experts, where rank 1", [&] { run(discard); }},
  });
}

TEST_F(Straying, BetweenThePiecesOfAGraph) {
  const Training training(job(), [] { return layers(3); }, {.step = {.graph = GraphMode::layer}});
  bool strays = false;
  training.model->blocks()[0]->add_hooks({.pre_forward = [&](nn::Call& call) {
    if (strays) dist::all_reduce(job(), call.inputs[0]);
  }});
  wait_after(*training.model->blocks()[2]);
  for (int64_t step = 1; step <= 3; ++step) training.train_on(points(step));
  strays = rank == 0;
  EXPECT_TRUE(fails_with("rank 0 calls all_reduce of f32[12, 10] at the root, where rank 1 replays a graph, in which",
                         [&] { training.train_on(points(4)); }));
}

TEST_F(Straying, InAStepOfAModelThatIsNotSharded) {
  const MakeModel model = [] {
    auto made = std::make_unique<Scripted>();
    made->predict = [&layer = made->add<Layer>("only")](const Tensor& x) { return dist::all_reduce(job(), layer(x)); };
    return made;
  };
  const Training training(dist::alone(), model, {.step = {}});
  for (int64_t step = 1; step <= 3; ++step) training.train_on(points(step));
  if (rank == 0) training.model->add_hooks({.pre_forward = [](nn::Call& /*call*/) {}});
  EXPECT_TRUE(fails_with("rank 0 calls all_reduce of f32[24, 10] at the root, where rank 1 replays a graph",
                         [&] { training.train_on(points(4)); }));
}

TEST_F(Straying, WithGraphsOfOnesOwn) {
  const Tensor x = dist::all_reduce(job(), Tensor::zeros({2}));
  const auto sum_x = [&] { dist::all_reduce(job(), x); };
  const std::array graphs{Graph(default_device(), sum_x), Graph(default_device(), sum_x)};
  expect_refused({
      {"rank 0 replays a graph, number", [&] { graphs.at(rank).replay(); }},
      {"at the root while it captures a graph", [&] { rank == 0 ? sum_x() : void(Graph(default_device(), sum_x)); }},
  });
}

TEST_F(Straying, AfterCatchingAnErrorInBackward) {
  const Training training(job(), [] { return layers(3); }, {});
  const auto fail_or_wait = [&](nn::Call& call) {
    require(rank == 0, "a hook has failed");
    call.outputs[0].values();
  };
  for (nn::ModuleBase* block : training.model->blocks()) block->add_hooks({.pre_backward = fail_or_wait});
  const auto train = [&] { training.train_on(points(1)); };
  EXPECT_TRUE(rank == 0 || fails_with("a hook has failed", train));
  EXPECT_TRUE(fails_with("rank 0 starts reduce_scatter", train));
}

// These end the job, so tests/dist/straying gives each its own, of 4 ranks.

/// Two stages of one link and two layers each. A rank skips the first of them when `skips` says so.
class Stages final : public nn::Chain {
 public:
  explicit Stages(const std::function<bool()>& skips) {
    const List<Layer> row = add_list<Layer>("layers", 4);
    for (const int i : {0, 2}) {
      const auto run = [=](const Tensor& input, const nn::Batch& batch) {
        const Tensor x = i == 0 ? batch.inputs : input;
        const Tensor y = row[i + 1](skips() ? x : row[i](x));
        return i == 0 ? y : sum(y);
      };
      add_link({run, {&row[i].get(), &row[i + 1].get()}});
      wait_after(row[i + 1]);
    }
    declare_capturable();
  }

  Shape link_shape(const nn::Batch& batch) const override { return batch.inputs.shape(); }
};

TEST(StrayingInAPipeline, DISABLED_AtAUnit) {
  const MakeModel model = [] { return std::make_unique<Stages>([] { return job().rank() == 3; }); };
  Training(job(), model, {.shard = {.pp = 2}, .step = {4}}).train_on(points(1));
}

TEST(StrayingInAPipeline, DISABLED_BetweenThePiecesOfAGraph) {
  const MakeModel model = [] { return std::make_unique<Stages>([] { return false; }); };
  const Training training(job(), model, {.shard = {.pp = 2}, .step = {.microbatches = 4, .graph = GraphMode::layer}});
  int64_t step = 1;
  training.model->blocks()[0]->add_hooks({.pre_forward = [&](nn::Call& call) {
    if (step == 4 && job().rank() == 1) dist::all_reduce(job(), call.inputs[0]);
  }});
  for (; step <= 4; ++step) training.train_on(points(step));
}

}  // namespace
}  // namespace quern::testing

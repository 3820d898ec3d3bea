// A Step that replays a graph gives what an eager one does, or says why it cannot.
#include <atomic>

#include "models.h"
#include "numerics.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

/// Two layers, whose input goes through `before`.
MakeModel layers_after(const std::function<Tensor(const Tensor&)>& before) {
  return [before] {
    auto made = layers(2);
    made->predict = [before, inner = made->predict](const Tensor& x) { return inner(before(x)); };
    return made;
  };
}

TEST(StepGraph, AGraphFollowsTheScheduleDropoutAndTokenCountsAcrossEvaluationsAndSaves) {
  const auto run = [](GraphMode graph) {
    const Schedule schedule{.type = Schedule::Type::cosine, .warmup_steps = 3, .total_steps = 7};
    Training training(job(), decoder("gpt2"),
                      {.shard = {.dtype = DType::bf16},
                       .step = {.microbatches = 2, .graph = graph},
                       .adamw = nn::AdamWOptions{.max_grad_norm = 1, .schedule = schedule}});
    Outcome outcome;
    for (int64_t step = 1; step <= 7; ++step) {
      outcome.reports.push_back(training.train_on(tokens(step)));
      if (step % 2 == 0)
        outcome.reports.push_back({.loss = training.step->evaluate(training.share_of(tokens(99))).loss});
      if (step % 3 == 1) outcome.last = weights_of(*training.model);
    }
    return outcome;
  };
  const Outcome eager = run(GraphMode::none);
  EXPECT_TRUE(identical(run(GraphMode::step), eager));
  EXPECT_TRUE(identical(run(GraphMode::layer), eager));
}

TEST(StepGraph, AHookOnTheHostSeesEveryStepUnderAutomaticGraphs) {
  const auto watch = [](GraphMode graph) {
    Training training(job(), [] { return layers(3); }, {.step = {.graph = graph}});
    std::vector<float> seen;
    training.model->blocks()[1]->add_hooks(
        {.post_forward = [&](nn::Call& call) { seen.push_back(sum(call.outputs[0]).item()); },
         .pre_backward = [&](nn::Call& call) { seen.push_back(sum(call.outputs[0]).item()); }});
    for (int64_t step = 1; step <= 4; ++step) training.train_on(points(step));
    return std::pair(seen, training.step->graph_choice());
  };
  const auto [seen, choice] = watch(GraphMode::automatic);
  EXPECT_EQ(seen.size(), 8);
  EXPECT_EQ(seen, watch(GraphMode::none).first);
  EXPECT_EQ(choice.mode, GraphMode::layer);
  EXPECT_EQ(choice.reason, "a hook on layers.1 is not declared capturable");
  EXPECT_TRUE(fails_with("cuda_graph is step, but a hook on layers.1", [&] { watch(GraphMode::step); }));
}

TEST(StepGraph, ACapturableHookReadsValuesOnEveryReplay) {
  Training training(job(), two_layers, {.step = {.graph = GraphMode::step}});
  std::atomic<int> reads = 0;
  const auto read = [&](nn::Call& call) {
    call.outputs[0].when_ready([&](std::span<const float> /*values*/) { ++reads; });
  };
  training.model->add_hooks({.post_forward = read, .capturable = true});
  for (int64_t step = 1; step <= 5; ++step) training.train_on(points(step));
  synchronize();
  EXPECT_EQ(reads, 5);
}

TEST(StepGraph, AHookThatReplacesTensorsTurnsAutomaticGraphsOff) {
  const MakeModel model = [] {
    auto made = layers(2);
    made->blocks()[0]->add_hooks({.post_forward = [](nn::Call& call) { call.outputs[0] = call.outputs[0] * 0.5; }});
    return made;
  };
  EXPECT_TRUE(matches(train(job(), model, points, {.step = {}}), reference(model, points)));
}

TEST(StepGraph, GivesAVariableInTheModelTheSameGradientInReplays) {
  const auto gradients = [](GraphMode graph) {
    const Tensor gate = variable(Tensor::full({}, 1));
    const MakeModel model = [&] {
      auto made = layers(1);
      made->predict = [&, inner = made->predict](const Tensor& x) { return inner(x) * gate; };
      return made;
    };
    const Training training(dist::alone(), model, {.step = {.graph = graph}});
    std::vector<float> seen;
    for (int64_t step = 1; step <= 6; ++step) {
      training.train_on(points(step));
      seen.push_back(gradient(gate).item());
      if (step % 2 == 1) clear_gradient(gate);
    }
    return seen;
  };
  EXPECT_EQ(gradients(GraphMode::step), gradients(GraphMode::none));
}

TEST(StepGraph, WhatAHookOnTheHostKeepsStaysValid) {
  const auto collect = [](GraphMode graph) {
    const Training training(job(), two_layers, {.step = {.microbatches = 2, .graph = graph}});
    Tensors kept;
    const auto keep = [&](nn::Call& call) { kept.push_back(transpose(detach(call.outputs[0]))); };
    training.model->blocks()[0]->add_hooks({.post_forward = keep, .pre_backward = keep});
    for (int64_t step = 1; step <= 4; ++step) training.train_on(points(step));
    return concat(kept);
  };
  EXPECT_TRUE(identical(collect(GraphMode::layer), collect(GraphMode::none)));
}

TEST(StepGraph, FollowsATensorThatIsReplacedBetweenSteps) {
  const auto run = [](GraphMode graph) {
    Tensor factor = Tensor::full({}, 1);
    const Training training(job(), layers_after([&](const Tensor& x) { return x * factor; }),
                            {.step = {.graph = graph}});
    for (int64_t step = 1; step <= 7; ++step) {
      if (step == 4 && job().rank() == 0) factor = Tensor::full({}, 0.5);
      training.train_on(points(step));
    }
    return weights_of(*training.model);
  };
  EXPECT_EQ(run(GraphMode::step), run(GraphMode::none));
}

TEST(StepGraph, ThatWasAskedForRefusesATensorThatAHookOnTheHostHandsToTheModel) {
  Tensor handed;
  const Training training(dist::alone(), layers_after([&](const Tensor& x) { return x + handed; }),
                          {.step = {.graph = GraphMode::layer}});
  training.model->add_hooks({.pre_forward = [&](nn::Call& call) { handed = mean(call.inputs[0]); }});
  training.train_on(points(1));
  EXPECT_TRUE(fails_with("a hook on the root has replaced a tensor that the graph uses",
                         [&] { training.train_on(points(2)); }));
}

TEST(StepGraph, IsOffWhereAHookOnTheHostCollectsTensors) {
  for (const bool derived : {false, true}) {
    Tensors collected;
    const MakeModel model = [&] {
      auto made = layers(2);
      made->blocks()[0]->add_hooks({.post_forward = [&](nn::Call& call) {
        collected.push_back(derived ? detach(call.outputs[0]) * 2 : call.outputs[0]);
      }});
      made->predict = [&, inner = made->predict](const Tensor& x) {
        Tensor y = inner(x);
        for (const Tensor& feature : std::exchange(collected, {})) y = y + feature;
        return y;
      };
      return made;
    };
    EXPECT_TRUE(identical(train(job(), model, points, {.step = {}}), train(job(), model, points, {})));
  }
}

TEST(StepGraph, IsOffForAModelThatReplacesItsOwnState) {
  const auto run = [](GraphMode graph) {
    Tensor running = Tensor::zeros({});
    const auto center = [&](const Tensor& x) { return x - (running = running * 0.5 + mean(x)); };
    return train(job(), layers_after(center), points, {.step = {.graph = graph}, .steps = 6});
  };
  EXPECT_TRUE(identical(run(GraphMode::automatic), run(GraphMode::none)));
}

TEST(StepGraph, IsOffForAModelThatTrainsAnother) {
  const auto run = [](GraphMode graph) {
    Layer encoder;
    dist::fully_shard(encoder, job());
    nn::Sgd optimizer(encoder.parameters(), {.lr = 0.1});
    const Training training(job(), layers_after(std::ref(encoder)), {.step = {.graph = graph}});
    for (int64_t step = 1; step <= 4; ++step) {
      training.train_on(points(step));
      optimizer.step();
    }
    return weights_of(encoder);
  };
  EXPECT_EQ(run(GraphMode::automatic), run(GraphMode::none));
  EXPECT_TRUE(fails_with("but the model trains linear.", [&] { run(GraphMode::step); }));
}

TEST(StepGraph, TakesInATeacherAndFollowsItsHooks) {
  const auto run = [](GraphMode graph) {
    Layer teacher;
    nn::initialize(teacher);
    const auto ask = [&](const Tensor& x) { return detach(teacher(x)); };
    const Training training(job(), layers_after(ask), {.step = {.graph = graph}});
    const auto halve = [](nn::Call& call) { call.outputs[0] = call.outputs[0] * 0.5; };
    for (int64_t step = 1; step <= 6; ++step) {
      if (step == 4) teacher.add_hooks({.post_forward = halve, .capturable = true});
      training.train_on(points(step));
    }
    return weights_of(*training.model);
  };
  EXPECT_EQ(run(GraphMode::step), run(GraphMode::none));
}

TEST(StepGraph, OwesNothingToAnAccumulationThatWasGivenUp) {
  const auto run = [](GraphMode graph) {
    const Training training(job(), two_layers,
                            {.shard = {.strategy = dist::Strategy::no_shard}, .step = {.graph = graph}});
    for (int64_t step = 1; step <= 2; ++step) training.train_on(points(step));
    {
      const MicrobatchScope first_of_two(0, 2);
      backward((*training.model)(training.share_of(points(9))));
    }
    training.train_on(points(3));
    return gradients_of(*training.model);
  };
  EXPECT_EQ(run(GraphMode::step), run(GraphMode::none));
}

}  // namespace
}  // namespace quern::testing

#include <algorithm>

#include <quern/core/launch.h>
#include <quern/core/raw.h>

#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;
using dist::Strategy;

class EachStrategy : public ::testing::TestWithParam<Strategy> {};
INSTANTIATE_TEST_SUITE_P(Fsdp, EachStrategy, ::testing::ValuesIn(all_strategies),
                         [](const auto& test) { return std::to_string(test.index); });

void expect_match_eagerly_and_in_a_graph(Strategy strategy, bool stress) {
  const MakeModel model = decoder("gpt2", R"("n_layer": 3)");  // tied, with biases and dropout
  Recipe recipe{.shard = {.strategy = strategy}, .steps = 3, .sgd = {.lr = 0.1, .momentum = 0.5, .weight_decay = 0.01}};
  recipe.step.microbatches = 2;
  const Outcome eager = train(job(), model, tokens, recipe);
  EXPECT_TRUE(matches(eager, reference(model, tokens, recipe)));
  recipe.stress = stress;
  if (stress) {
    EXPECT_TRUE(identical(train(job(), model, tokens, recipe), eager));
  }
  recipe.step.graph = GraphMode::step;
  EXPECT_TRUE(identical(train(job(), model, tokens, recipe), eager));
}

TEST_P(EachStrategy, MatchesOneRankEagerlyAndInAGraph) { expect_match_eagerly_and_in_a_graph(GetParam(), false); }

TEST_P(EachStrategy, IsUnchangedByStress) { expect_match_eagerly_and_in_a_graph(GetParam(), true); }

TEST_P(EachStrategy, MatchesOneRankWithReplicatedShardGroups) {
  const MakeModel model = decoder("qwen3");
  const Recipe recipe{.shard = {.strategy = GetParam(), .dp_replicate = job().size() % 2 == 0 ? 2 : job().size()},
                      .step = {.microbatches = 3}};
  EXPECT_TRUE(matches(train(job(), model, tokens, recipe), reference(model, tokens)));
}

TEST_P(EachStrategy, MatchesInAHandWrittenLoopWithOrWithoutAMicrobatchScope) {
  const MakeModel model = [] { return layers(3); };
  for (const bool scoped : {true, false}) {
    const Training training(job(), model, {.shard = {.strategy = GetParam()}});
    for (int64_t step = 1; step <= 4; ++step) {
      const nn::Batch own = training.share_of(points(step));
      const int64_t rows = own.inputs.size(0);
      for (int64_t row = 0; row < rows; ++row) {
        const MicrobatchScope scope(scoped ? row : 0, scoped ? rows : 1);
        backward((*training.model)({slice(own.inputs, 0, row, row + 1), slice(own.targets, 0, row, row + 1)}) /
                 samples);
      }
      training.optimizer->step();
    }
    Outcome expected = reference(model, points);
    expected.reports.clear();
    EXPECT_TRUE(matches({expected.first, weights_of(*training.model)}, expected)) << "scoped " << scoped;
  }
}

TEST_P(EachStrategy, CommunicatesNoMoreOftenThanItMust) {
  constexpr int64_t units = 4;  // the root is one
  constexpr int64_t microbatches = 3;
  Training training(job(), [] { return layers(units - 1); },
                    {.shard = {.strategy = GetParam()}, .step = {microbatches, true, GraphMode::none}});
  const auto step = [&] { training.train_on(points(1)); };
  step();
  const std::map<Strategy, std::pair<int64_t, int64_t>> gathers_and_scatters{
      {Strategy::no_shard, {0, 0}},
      {Strategy::optim, {units, units}},
      {Strategy::optim_grads, {units, units * microbatches}},
      {Strategy::optim_grads_params, {(2 * units - 1) * microbatches, units * microbatches}}};
  EXPECT_EQ(std::pair(count_launches("all_gather", step), count_launches("reduce_scatter", step)),
            gathers_and_scatters.at(GetParam()));
  // Two scalars go round in every step: the losses and the gradient's norm.
  EXPECT_EQ(count_launches("all_reduce", step), 2 + (GetParam() == Strategy::no_shard ? units : 0));
}

TEST(Fsdp, OneRankCommunicatesNothing) {
  Training training(dist::alone(), two_layers, {});
  EXPECT_TRUE(training.model->hooks().empty());
  EXPECT_EQ(count_launches("all_reduce", [&] { training.train_on(points(1)); }), 0);
}

TEST(Fsdp, RestingMemoryFallsWithTheNumberOfRanks) {
  const auto resting_bytes = [](const dist::World& world, DType dtype) {
    const int64_t before = memory_stats().used;
    Training training(world, decoder("llama", R"("hidden_size": 128, "intermediate_size": 384)"),
                      {.shard = {.dtype = dtype}, .adamw = nn::AdamWOptions{}});
    for (int64_t step = 1; step <= 2; ++step) training.train_on(tokens(step));
    return static_cast<double>(memory_stats().used - before);
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const double share = resting_bytes(job(), dtype) / resting_bytes(dist::alone(), dtype);
    if (job().rank() == 0)
      fmt::print("{} ranks in {} hold {:.4f} of one rank's memory each\n", job().size(), dtype, share);
    EXPECT_NEAR(share * job().size(), 1, 0.02);
  }
}

TEST(Fsdp, AHostThatRunsFarAheadTakesNoMoreMemoryAtAnyDepth) {
  std::vector<int64_t> gathered;
  for (const int64_t depth : {8, 32}) {
    Training training(job(), [&] { return layers(depth); }, {.sgd = {.lr = 1e-3}});
    for (int64_t step = 1; step <= 2; ++step) training.train_on(points(step));
    const int64_t allocations = memory_stats().device_allocations;
    const nn::Batch batch = training.share_of(points(3));
    stall(Stream::current(), 50'000);
    for (int step = 0; step < 3; ++step) {
      backward((*training.model)(batch));
      training.optimizer->step();
    }
    EXPECT_EQ(memory_stats().device_allocations, allocations);
    gathered.push_back(training.layout->peak_gathered_units());
  }
  EXPECT_EQ(gathered[0], gathered[1]);
  EXPECT_LE(gathered[1], 3);  // the root, the running unit and the next
}

TEST(Fsdp, RanksDrawTheirOwnDropoutMasksInAHandWrittenLoop) {
  const Training training(job(), decoder("gpt2"), {});
  const Tensor same_ids = raw::move_to(tokens(1).inputs, default_device());
  const std::vector<std::string> sums = job().share(fmt::format("{}", sum((*training.model)({same_ids})).item()));
  EXPECT_EQ(std::ranges::count(sums, sums.front()), 1);
}

TEST(Fsdp, AnAuxiliaryLossWeighsAsOnOneRankInAHandWrittenLoop) {
  const auto gradients = [](const dist::World& world) {
    const Training training(world, mixture(R"("attention_dropout": 0)"), {.recompute = true});
    backward((*training.model)(training.share_of(tokens(1))) / samples);
    return gradients_of(*training.model);
  };
  EXPECT_TRUE(matches(gradients(job()), gradients(dist::alone())));
}

TEST(Fsdp, AHooksAuxiliaryLossWeighsAsOnOneRankInAUnitThatIsCalledDirectly) {
  const MakeModel model = [] {
    auto made = layers(1);
    nn::freeze(*made, "gain");
    made->blocks()[0]->add_hooks({.post_forward = [](nn::Call& call) { add_auxiliary_loss(mean(call.outputs[0])); }});
    return made;
  };
  const auto gradients = [&](const dist::World& world) {
    const Training training(world, model, {});
    auto& unit = dynamic_cast<Layer&>(*training.model->blocks()[0]);
    backward(sum(unit(training.share_of(points(1)).inputs)) / samples);
    return gradients_of(*training.model);
  };
  EXPECT_TRUE(matches(gradients(job()), gradients(dist::alone())));
}

TEST(Fsdp, ReadingAnUngatheredParameterNamesIt) {
  const Training training(job(), two_layers, {});
  EXPECT_TRUE(fails_with("tanh: parameter layers.1.linear.bias is not gathered",
                         [&] { tanh(training.model->parameters().back()); }));
}

TEST(Fsdp, UpdatesEveryTensorThoughSomeShardsAreEmpty) {
  // Each vector fits into one rank's part, so every rank has nothing of the first, a middle or the last.
  const MakeModel model = [] {
    auto scripted = std::make_unique<Scripted>();
    nn::Parameters gains;
    for (int i = 0; i < job().size() + 1; ++i)
      gains.push_back(scripted->add_parameter(fmt::format("gain{}", i), {toy_width}, nn::Init::constant(1)));
    scripted->predict = [gains](Tensor x) {
      for (const nn::Parameter& gain : gains) x = x * gain;
      return x;
    };
    return scripted;
  };
  const Recipe recipe{.sgd = {.lr = 0.1, .momentum = 0.9}};
  EXPECT_TRUE(matches(train(job(), model, points, recipe), reference(model, points, recipe)));
}

}  // namespace
}  // namespace quern::testing

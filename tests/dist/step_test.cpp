#include <cmath>
#include <limits>

#include <quern/core/raw.h>

#include "models.h"
#include "numerics.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

using StepOfTwoRanks = OnTwoRanks;

TEST_F(StepOfTwoRanks, WeighsEveryScoredTokenAlikeHoweverTheBatchIsCut) {
  constexpr int64_t length = 500;
  const MakeBatch uneven = [](int64_t step) {
    const Tensor targets = random_ids({4, length}, step, 0, 37);
    for (int64_t row = 0; const int64_t scored : {1, 7, 60, 500}) {
      raw::fill(raw::slice(raw::slice(targets, 0, row, row + 1), 1, scored, length), -100);
      ++row;
    }
    return nn::Batch{random_ids({4, length}, step + 100, 0, 37), targets};
  };
  const MakeModel model = decoder("llama", R"("num_hidden_layers": 2)");
  const Outcome expected = reference(model, uneven);
  EXPECT_TRUE(matches(train(dist::alone(), model, uneven, {.step = {.microbatches = 4}}), expected));
  EXPECT_TRUE(matches(train(job(), model, uneven, {}), expected));
  EXPECT_TRUE(matches(train(job(), model, uneven, {.shard = {.pp = 2}, .step = {.microbatches = 4}}), expected));
}

TEST(Step, TheFirstAdamWStepMovesWeightsByTheRateWithGraphsOnOrOff) {
  for (const GraphMode graph : {GraphMode::none, GraphMode::step}) {
    const Outcome outcome = train(
        job(), two_layers, points,
        {.step = {.graph = graph}, .steps = 1, .adamw = nn::AdamWOptions{.lr = 0.01, .eps = 1e-12, .weight_decay = 0}});
    EXPECT_EQ(outcome.reports.front().update.step, 1);
    for (const auto& [name, first] : outcome.first) {
      for (size_t i = 0; i < first.size(); ++i)
        EXPECT_NEAR(std::abs(outcome.last.at(name)[i] - first[i]), 0.01, 1e-6) << name;
    }
  }
}

TEST(Step, LeavesTheGradientThatItUsedToBeRead) {
  for (const dist::Strategy strategy : all_strategies) {
    const Training training(job(), two_layers, {.shard = {.strategy = strategy}, .step = {2}});
    const nn::Parameter gain = training.model->parameters()[0];
    for (int64_t step = 1; step <= 4; ++step) {
      const Tensor before = gain.full();
      training.train_on(points(step));
      backward(sum(variable(before)));  // of no concern to the model
      EXPECT_TRUE(close(gain.full_gradient(), (before - gain.full()) / 0.1, 1e-4)) << step;
    }
    training.optimizer->zero_grad();
    EXPECT_EQ(sum(abs(gain.full_gradient())).item(), 0);
  }
}

TEST(Step, LeavesASecondOptimizerItsGradientsAlsoInReplays) {
  const MakeModel model = two_layers;
  const Training training(job(), model, {});
  const nn::Parameters all = training.model->parameters();
  nn::Sgd first({all.begin(), all.begin() + 2}, {.lr = 0.1});
  nn::Sgd second({all.begin() + 2, all.end()}, {.lr = 0.1});
  dist::Step step(*training.model, first, {.graph = GraphMode::step});
  for (int64_t n = 1; n <= 4; ++n) {
    step(training.share_of(points(n)));
    second.step();
  }
  EXPECT_TRUE(matches(weights_of(*training.model), reference(model, points).last));
}

TEST(Step, CountsNoTokensOfOtherPassesInItsLoads) {
  const Training busy(dist::alone(), mixture(), {});
  (*busy.model)(tokens(2));
  EXPECT_EQ(busy.train_on(tokens(1)).max_load, Training(dist::alone(), mixture(), {}).train_on(tokens(1)).max_load);
}

TEST(Step, OfOneRankAloneLeavesTheShardedModelInStep) {
  const MakeModel model = two_layers;
  const Training sharded(job(), model, {.shard = {.strategy = dist::Strategy::optim}});
  const Training aside(dist::alone(), model, {.step = {}});
  const double loss = sharded.step->evaluate(sharded.share_of(points(1))).loss;
  for (int64_t step = 1; job().rank() == 0 && step <= 3; ++step) aside.train_on(points(step));
  EXPECT_EQ(sharded.step->evaluate(sharded.share_of(points(1))).loss, loss);
}

TEST(Step, AllRanksSkipAnUpdateThatIsNotFiniteOnOneAndGiveUpAfterTen) {
  const nn::Batch poisoned = points(2);
  raw::fill(raw::slice(poisoned.targets, 0, samples - 1, samples), std::numeric_limits<double>::infinity());
  const MakeModel model = two_layers;
  Training training(job(), model, {.step = {.graph = GraphMode::step}, .adamw = nn::AdamWOptions{}});
  training.train_on(points(1));
  const Weights before = weights_of(*training.model);
  EXPECT_EQ(training.train_on(poisoned).update.skips_in_a_row, 1);
  EXPECT_EQ(weights_of(*training.model), before);
  EXPECT_EQ(training.train_on(points(3)).update.skips_in_a_row, 0);

  Training unharmed(job(), model, {.adamw = nn::AdamWOptions{}});
  for (const int64_t step : {1, 3}) unharmed.train_on(points(step));
  EXPECT_EQ(weights_of(*training.model), weights_of(*unharmed.model));

  for (int skips = 1; skips <= 10; ++skips) EXPECT_EQ(training.train_on(poisoned).update.skips_in_a_row, skips);
  EXPECT_TRUE(fails_with("not finite in 10 steps in a row", [&] { training.train_on(poisoned); }));
}

}  // namespace
}  // namespace quern::testing

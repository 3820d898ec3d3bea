#include <cmath>

#include <quern/nn/fp8.h>

#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

const MakeModel plain = mixture(
    R"("hidden_size": 32, "head_dim": 16, "moe_intermediate_size": 32, "num_hidden_layers": 2, "mlp_only_layers": [0], "intermediate_size": 48,
                                   "attention_dropout": 0, "initializer_range": 0.1)");

std::unique_ptr<nn::Model> in_fp8() {
  auto model = plain();
  nn::Fp8::apply(*model);
  return model;
}

const Recipe in_bf16{.shard = {.dtype = DType::bf16}, .step = {2, true, GraphMode::none}, .steps = 5};

class Fp8Training : public ::testing::Test {
  void SetUp() override {
    if (job().size() % 2 != 0) GTEST_SKIP() << "it is for 2 or 4 ranks";
  }
};

TEST_F(Fp8Training, StartsAsBf16DoesAndThenStaysNearIt) {
  const Outcome actual = train(dist::alone(), in_fp8, tokens, in_bf16);
  const Outcome expected = train(dist::alone(), plain, tokens, in_bf16);
  EXPECT_EQ(actual.reports[0].loss, expected.reports[0].loss);
  for (size_t i = 1; i < expected.reports.size(); ++i) {
    EXPECT_NE(actual.reports[i].loss, expected.reports[i].loss);
    EXPECT_NEAR(actual.reports[i].loss / expected.reports[i].loss, 1, 0.01);
    EXPECT_NEAR(actual.reports[i].update.grad_norm / expected.reports[i].update.grad_norm, 1, 0.05);
  }
}

TEST_F(Fp8Training, KeptCopiesFollowEveryUpdateAlsoUnderAGraph) {
  Recipe recipe = in_bf16;
  recipe.sgd.lr = 1;
  const Outcome eager = train(dist::alone(), in_fp8, tokens, recipe);
  recipe.step.graph = GraphMode::step;
  EXPECT_TRUE(identical(train(dist::alone(), in_fp8, tokens, recipe), eager));

  Training kept(dist::alone(), in_fp8, recipe);
  for (int64_t step = 1; step <= 4; ++step) kept.train_on(tokens(step));
  Training fresh(dist::alone(), in_fp8, recipe);
  const nn::Parameters parameters = kept.model->parameters();
  for (size_t i = 0; i < parameters.size(); ++i) fresh.model->parameters()[i].assign(parameters[i].full());
  EXPECT_EQ(kept.train_on(tokens(5)).loss, fresh.train_on(tokens(5)).loss);
}

TEST_F(Fp8Training, MeasuresAgainAfterWeightsOfAnotherRangeAreLoaded) {
  const auto losses_after_loading = [](const MakeModel& model) {
    Recipe recipe = in_bf16;
    recipe.sgd.lr = 0;
    recipe.step.graph = GraphMode::step;
    Training training(job(), model, recipe);
    for (int64_t step = 1; step <= 4; ++step) training.train_on(tokens(step));
    for (const nn::Parameter& parameter : nn::parameters_matching(*training.model, "*mlp*proj*"))
      parameter.assign(parameter.full() * 100);
    return std::array{training.train_on(tokens(5)).loss, training.train_on(tokens(6)).loss};
  };
  const auto actual = losses_after_loading(in_fp8);
  const auto expected = losses_after_loading(plain);
  EXPECT_EQ(actual[0], expected[0]);
  EXPECT_NEAR(actual[1] / expected[1], 1, 0.01);
}

TEST_F(Fp8Training, MeasuresAgainAfterAFirstStepThatWasSkipped) {
  const auto second_loss = [](const MakeModel& model) {
    const Training training(job(), model, in_bf16);
    nn::HookHandle spoiling =
        training.model->add_hooks({.post_forward = [](nn::Call& call) { call.outputs[0] = call.outputs[0] * NAN; }});
    EXPECT_EQ(training.train_on(tokens(1)).update.skips_in_a_row, 1);
    spoiling.remove();
    return training.train_on(tokens(2)).loss;
  };
  EXPECT_EQ(second_loss(in_fp8), second_loss(plain));
}

TEST_F(Fp8Training, GoesOnAfterACallOfAnotherModelInFp8) {
  const Training teacher(dist::alone(), in_fp8, in_bf16);
  const MakeModel student = [&] {
    auto model = in_fp8();
    const auto ask = [&](nn::Call& /*call*/) {
      const Evaluation evaluation;
      (*teacher.model)(tokens(1));
    };
    model->blocks()[0]->add_hooks({.pre_forward = ask});
    return model;
  };
  EXPECT_TRUE(identical(train(dist::alone(), student, tokens, in_bf16), train(dist::alone(), in_fp8, tokens, in_bf16)));
}

TEST_F(Fp8Training, NoBitIsChangedByGraphsOverlapOrRecomputationInAnyLayout) {
  const Outcome alone = train(dist::alone(), in_fp8, tokens, in_bf16);
  for (const auto& [pp, ep] : {std::pair{1, 1}, {1, 2}, {2, job().size() / 2}}) {
    Recipe recipe = in_bf16;
    recipe.shard = {.pp = pp, .ep = ep, .dtype = DType::bf16};
    recipe.step.overlap = false;
    const Outcome expected = train(job(), in_fp8, tokens, recipe);
    EXPECT_NEAR(expected.reports.back().loss / alone.reports.back().loss, 1, 0.01);
    recipe.step = {2, true, GraphMode::step};
    recipe.recompute = recipe.stress = true;
    EXPECT_TRUE(identical(train(job(), in_fp8, tokens, recipe), expected)) << "pp " << pp << ", ep " << ep;
  }
}

TEST(Fp8, RefusesAGlobThatMatchesNothingAndAModelWithNothingToTake) {
  EXPECT_TRUE(fails_with("matches no parameter", [] { nn::Fp8::apply(*plain(), {"absent"}); }));
  EXPECT_TRUE(fails_with("no weight is left", [] { nn::Fp8::apply(*plain(), {"*"}); }));
}

}  // namespace
}  // namespace quern::testing

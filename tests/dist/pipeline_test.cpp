#include <ranges>

#include <quern/autograd/tape.h>
#include <quern/core/raw.h>

#include "models.h"

namespace quern::testing {
namespace {

TEST(Pipeline, MatchesOneRankWithAnyNumberOfMicrobatches) {
  const MakeModel model = decoder("gpt2", R"("n_layer": 9)");
  const Outcome expected = reference(model, tokens, {.steps = 3});
  for (int64_t microbatches = 1; microbatches <= 9; ++microbatches) {
    for (const int virtual_stages : {1, 2}) {
      const Recipe recipe{
          .shard = {.pp = job().size(), .virtual_stages = virtual_stages}, .step = {microbatches}, .steps = 3};
      EXPECT_TRUE(matches(train(job(), model, tokens, recipe), expected)) << microbatches << " x " << virtual_stages;
    }
  }
}

TEST(Pipeline, EvaluatesAsOneRankDoes) {
  const MakeModel model = decoder("gpt2", R"("n_layer": 8)");
  const Training staged(job(), model,
                        {.shard = {.pp = job().size(), .virtual_stages = 2}, .step = {.microbatches = 5}});
  const Training whole(dist::alone(), model, {});
  const dist::Score score = staged.step->evaluate(tokens(1));
  const dist::Score expected = whole.step->evaluate(tokens(1));
  EXPECT_NEAR(score.loss / expected.loss, 1, 1e-5);
  EXPECT_EQ(score.targets, expected.targets);
}

TEST(Pipeline, TrainsBehindAFrozenFirstStage) {
  const MakeModel model = [] {
    auto made = decoder("llama")();
    for (const char* glob : {"*embed_tokens*", "*layers.[012].*"}) nn::freeze(*made, glob);
    return made;
  };
  EXPECT_TRUE(
      matches(train(job(), model, tokens, {.shard = {.pp = job().size()}, .step = {3}}), reference(model, tokens)));
}

/// A link for each entry of `calls`, which runs that one of four layers; with `names_all`, each claims them all.
class Wired final : public nn::Chain {
 public:
  using After = std::function<Tensor(const Tensor&)>;

  Wired(const std::vector<int>& calls, bool names_all, const After& after) {
    const List<Layer> row = add_list<Layer>("layers", 4);
    for (const auto& [link, layer] : std::views::enumerate(calls)) {
      const auto run = [=, first = link == 0, last = link + 1 == std::ssize(calls), &own = row[layer].get()](
                           const Tensor& x, const nn::Batch& batch) {
        const Tensor y = own(first ? batch.inputs : x);
        return last ? sum(pow(y - batch.targets, 2)) * 0.05 : after(y);
      };
      add_link({run, names_all ? blocks() : std::vector<ModuleBase*>{&row[layer].get()}});
    }
    declare_capturable();
  }

  Shape link_shape(const nn::Batch& batch) const override { return batch.inputs.shape(); }
};

TEST(Pipeline, MatchesOneRankWhereAStageHasNoGradientForAWeightOrItsOutput) {
  const Wired::After keep = [](const Tensor& y) { return y; };
  const Wired::After judge_and_cut = [](const Tensor& y) {
    add_auxiliary_loss(mean(y * y));
    return detach(y);
  };
  const std::map<std::string, MakeModel> models{
      {"named but not called", [&] { return std::make_unique<Wired>(std::vector{0, 1, 2, 3}, true, keep); }},
      {"shared and detached", [] { return std::make_unique<Wired>(std::vector{0, 1, 1, 0}, false, detach); }},
      {"auxiliary losses", [&] { return std::make_unique<Wired>(std::vector{0, 1, 2, 3}, false, judge_and_cut); }}};
  const int pp = job().size() == 4 ? 2 : job().size();
  for (const auto& [name, model] : models) {
    for (const dist::Strategy strategy : all_strategies) {
      const Recipe recipe{.shard = {.strategy = strategy, .pp = pp}, .step = {.microbatches = 2}};
      EXPECT_TRUE(matches(train(job(), model, points, recipe), reference(model, points))) << name;
    }
  }
}

TEST(Pipeline, DrawsAsOneRankDoesInAModuleThatLinksShare) {
  const MakeModel model = [] {
    auto made = std::make_unique<Wired>(std::vector{0, 1, 1, 0}, false, [](const Tensor& y) { return y; });
    const auto drop = [](nn::Call& call) { call.outputs[0] = dropout(call.outputs[0], 0.5); };
    for (nn::ModuleBase* block : made->blocks()) block->add_hooks({.post_forward = drop});
    return made;
  };
  EXPECT_TRUE(matches(train(job(), model, points, {.shard = {.pp = job().size()}}), reference(model, points)));
}

TEST(Pipeline, TakesAStateFromTheStageThatRunsItsModule) {
  nn::Parameter calls;
  const MakeModel model = [&] {
    auto made = std::make_unique<Wired>(std::vector{0, 1, 2, 3}, false, [](const Tensor& y) { return y; });
    calls = made->blocks()[3]->add_state("calls", {1}, nn::Init::constant(0));
    made->blocks()[3]->add_hooks({.pre_forward = [&](nn::Call& /*call*/) { raw::add_to(calls, Tensor::full({}, 1)); }});
    return made;
  };
  const Training training(job(), model, {.shard = {.pp = job().size()}, .step = {.microbatches = 3}});
  training.train_on(points(1));
  EXPECT_EQ(calls.full().item(), 3);
}

TEST(Pipeline, RefusesMoreStagesThanLinksAndAModelThatIsNoChain) {
  EXPECT_TRUE(fails_with("virtual_stages 4", [] {
    Training(job(), decoder("llama"), {.shard = {.pp = job().size(), .virtual_stages = 4}});
  }));
  EXPECT_TRUE(
      fails_with("nn::Chain", [] { Training(job(), [] { return layers(4); }, {.shard = {.pp = job().size()}}); }));
}

class TwoStagesOfTwoShards : public ::testing::Test {
  void SetUp() override {
    if (job().size() != 4) GTEST_SKIP() << "it is for 4 ranks";
  }
};

TEST_F(TwoStagesOfTwoShards, KeepBothCopiesOfATiedWeightIdentical) {
  const MakeModel model = decoder("llama", R"("tie_word_embeddings": true)");
  for (const dist::Strategy strategy : all_strategies) {
    Recipe recipe{.shard = {.strategy = strategy, .pp = 2, .stage_keep_bytes = 0}, .step = {3}};
    EXPECT_TRUE(matches(train(job(), model, tokens, recipe), reference(model, tokens)));

    recipe.adamw = nn::AdamWOptions{.max_grad_norm = 0.1};
    Training training(job(), model, recipe);
    for (int64_t step = 1; step <= 4; ++step) training.train_on(tokens(step));
    const std::vector<std::byte> own = training.model->parameters().front().shard().master.bytes();
    const std::vector<std::string> copies = job().share({reinterpret_cast<const char*>(own.data()), own.size()});
    EXPECT_FALSE(own.empty());
    EXPECT_EQ(copies[job().rank()], copies[(job().rank() + 2) % 4]);
  }
}

TEST_F(TwoStagesOfTwoShards, GatherOnceAStepWhereTheWeightsFit) {
  const auto gathers = [](int64_t microbatches, int64_t keep_bytes) {
    Training training(
        job(), decoder("llama"),
        {.shard = {.pp = 2, .stage_keep_bytes = keep_bytes}, .step = {microbatches, true, dist::GraphMode::none}});
    return count_launches("all_gather", [&] { training.train_on(tokens(1)); });
  };
  EXPECT_EQ(gathers(6, 1 << 20), gathers(1, 1 << 20));
  EXPECT_GT(gathers(6, 0), 6 * gathers(1, 1 << 20));
}

}  // namespace
}  // namespace quern::testing

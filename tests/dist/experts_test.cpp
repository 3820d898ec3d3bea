#include <algorithm>

#include <quern/autograd/experts.h>
#include <quern/core/trace.h>
#include <quern/dist/expert_parallel.h>
#include <quern/nn/moe/experts.h>

#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

/// A block as a user would write it, which knows nothing of ranks. `skew` pushes every token to expert 0.
class OwnBlock final : public nn::Module {
 public:
  OwnBlock(int64_t k, double skew) : k_(k), skew_(skew) { declare_capturable(); }

 private:
  Tensor forward(const Tensor& input) override {
    const Tensor x = mix_(input);
    const Tensor scores = sigmoid(router_(x));
    const Tensor first = less(cast(arange(experts_.count()), DType::f32), Tensor::full({}, 0.5));
    const Tensor chosen = top_k(scores + first * skew_, k_);
    return x + experts_(x, chosen, gather(scores, 1, chosen));
  }

  int64_t k_;
  double skew_;
  Layer& mix_ = add<Layer>("mix");
  nn::Linear& router_ = add<nn::Linear>("router", toy_width, 4);
  nn::Experts& experts_ = add<nn::Experts>("experts", 4, toy_width, 6, nn::Init::normal(0.3));
};

MakeModel own_mixture(int64_t k, double skew) {
  return [=] {
    auto model = std::make_unique<Scripted>();
    model->predict = [row = model->add_list<OwnBlock>("blocks", 3, k, skew)](Tensor x) {
      for (OwnBlock& block : row) x = block(x);
      return x;
    };
    return model;
  };
}

class SpreadExperts : public ::testing::Test {
  void SetUp() override {
    if (4 % job().size() != 0) GTEST_SKIP() << "it is for 2 or 4 ranks";
  }
};

TEST_F(SpreadExperts, MatchOneRankAtEveryEp) {
  const Outcome expected = reference(mixture(), tokens);
  for (int ep = 1; ep <= job().size(); ep *= 2) {
    EXPECT_TRUE(matches(train(job(), mixture(), tokens, {.shard = {.ep = ep}, .step = {2}}), expected)) << "ep " << ep;
  }
}

TEST_F(SpreadExperts, RefuseAVariableWhoseGradientARepeatedStepWouldDouble) {
  const Training training(job(), own_mixture(1, 0), {.shard = {.ep = 2}});
  const Tensor gate = variable(Tensor::full({}, 1));
  training.model->add_hooks({.post_forward = [&](nn::Call& call) { call.outputs[0] = call.outputs[0] * gate; }});
  EXPECT_TRUE(fails_with("the variable f32[] would get its gradient again", [&] { training.train_on(points(1)); }));
}

/// Whether a model that `change` has been applied to, before sharding, trains with spread experts as on one rank.
::testing::AssertionResult matches_one_rank(double skew, const std::function<void(nn::Model&)>& change,
                                            int64_t microbatches = 2) {
  const MakeModel model = [&] {
    auto made = own_mixture(2, skew)();
    change(*made);
    return made;
  };
  const Outcome expected = reference(model, points);
  for (const dist::Strategy strategy : all_strategies) {
    const Recipe recipe{.shard = {.strategy = strategy, .ep = 2}, .step = {microbatches}};
    if (auto result = matches(train(job(), model, points, recipe), expected); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

TEST_F(SpreadExperts, TrainThoseOfOneRankAlone) {
  EXPECT_TRUE(matches_one_rank(0, [](nn::Model& model) {
    for (const char* glob : {"*.mix.*", "*.router.*", "*.experts.[012].*"}) nn::freeze(model, glob);
  }));
}

TEST_F(SpreadExperts, AreRecomputedWithTheRoomOfTheirOwnCall) {
  const auto recompute_experts = [](nn::Model& model) {
    for (nn::ModuleBase* experts : model.find("experts")) experts->set_recompute(true);
  };
  EXPECT_TRUE(matches_one_rank(10, recompute_experts, /*microbatches=*/5));
}

TEST_F(SpreadExperts, ShowHooksThatComeLaterTheirOwnRanksTokens) {
  const auto run = [](const dist::World& world, int ep) {
    const Training training(world, own_mixture(2, 0), {.shard = {.ep = ep}});
    training.model->find("experts")[0]->add_hooks(
        {.post_forward = [](nn::Call& call) { call.outputs[0] = tanh(call.outputs[0] * 3); }});
    training.train_on(points(1));
    return gradients_of(*training.model);
  };
  EXPECT_TRUE(matches(run(job(), 2), run(dist::alone(), 1)));
}

TEST_F(SpreadExperts, OfATeacherTurnAutomaticGraphsOff) {
  OwnBlock teacher(2, 0);
  dist::fully_shard(teacher, job(), {.ep = 2});
  const MakeModel student = [&] {
    auto made = layers(1);
    made->predict = [&, inner = made->predict](const Tensor& x) { return inner(x) - detach(teacher(x)); };
    return made;
  };
  EXPECT_TRUE(identical(train(job(), student, points, {.step = {}}), train(job(), student, points, {})));
}

TEST_F(SpreadExperts, MatchOneRankWithSharedExpertsAndBalancingByBias) {
  const MakeModel model =
      decoder("deepseek_v3", R"("n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
      "moe_intermediate_size": 8, "first_k_dense_replace": 1, "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8,
      "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8)");
  const Recipe recipe{.shard = {.pp = job().size() / 2, .ep = 2}, .step = {3}, .recompute = true};
  EXPECT_TRUE(matches(train(job(), model, tokens, recipe), reference(model, tokens)));
}

TEST_F(SpreadExperts, DropNoTokenWhenAllGoToOneExpert) {
  const MakeModel model = own_mixture(1, 10);
  for (const GraphMode graph : {GraphMode::none, GraphMode::step}) {
    const Outcome outcome =
        train(job(), model, points, {.shard = {.ep = job().size()}, .step = {.graph = graph}, .stress = true});
    EXPECT_TRUE(matches(outcome, reference(model, points)));
    for (const auto& [name, first] : outcome.first) {
      if (!name.contains(".experts.")) continue;
      EXPECT_EQ(outcome.last.at(name) != first, name.contains(".experts.0.")) << name;
    }
  }
}

TEST_F(SpreadExperts, RedoAReplayedStepThatOverflows) {
  // Alike samples are routed alike, so the buffers that suited the earlier steps are too small for this one.
  const MakeBatch data = [](int64_t step) {
    const nn::Batch batch{cast(reshape(arange(1024 * toy_width, Device::cpu), {1024, toy_width}), DType::f32)};
    const Tensor inputs = sin(batch.inputs * (step == 5 ? 0 : 1.7) + static_cast<double>(step));
    return nn::Batch{inputs, cos(batch.inputs)};
  };
  const Recipe recipe{.shard = {.ep = job().size()}, .step = {.graph = GraphMode::step}, .steps = 7};
  EXPECT_TRUE(matches(train(job(), own_mixture(1, 0), data, recipe), reference(own_mixture(1, 0), data, recipe)));

  Training training(job(), own_mixture(1, 0), recipe);
  const Training whole(dist::alone(), own_mixture(1, 0), {});
  for (int64_t step = 1; step <= 4; ++step) training.train_on(data(step));
  const int64_t sizes = training.layout->expert_parallel()->generation();
  EXPECT_EQ(training.train_on(data(5)).update.step, 5);
  EXPECT_GT(training.layout->expert_parallel()->generation(), sizes);
  for (int64_t step = 1; step <= 5; ++step) whole.train_on(data(step));
  EXPECT_TRUE(matches(gradients_of(*training.model), gradients_of(*whole.model)));
}

TEST_F(SpreadExperts, WorkInAHandWrittenLoop) {
  const Training spread(job(), own_mixture(2, 0), {.shard = {.ep = 2}});
  const Training whole(dist::alone(), own_mixture(2, 0), {});
  for (const Training* training : {&spread, &whole}) backward((*training->model)(training->share_of(points(1))));
  EXPECT_TRUE(matches(gradients_of(*spread.model), gradients_of(*whole.model)));
}

TEST_F(SpreadExperts, ReportOneRanksNormWithStagesATiedWeightAndClipping) {
  const MakeModel skewed = mixture(R"("num_experts_per_tok": 1, "norm_topk_prob": false, "initializer_range": 0.5)");
  const Recipe recipe{.shard = {.pp = job().size() / 2, .ep = 2}, .step = {3}, .sgd = {.lr = 1, .max_grad_norm = 0.05}};
  const Outcome outcome = train(job(), skewed, tokens, recipe);
  EXPECT_TRUE(matches(outcome, reference(skewed, tokens, recipe)));
  for (const dist::StepReport& report : outcome.reports) {
    EXPECT_GT(report.update.grad_norm, 0.05);
    EXPECT_GT(report.max_load, 1.3);
  }
}

TEST_F(SpreadExperts, OverlapChangesNoBitAndNoHookAndStillReleasesLayers) {
  for (const int64_t microbatches : {1, 2, 5}) {
    const auto run = [&](bool overlap) {
      Training training(job(), mixture(R"("num_hidden_layers": 9)"),
                        {.shard = {.ep = 2}, .step = {microbatches, overlap, GraphMode::none}});
      std::map<std::string, int> fired;
      const auto count = [&](const char* point) {
        return [&fired, point](nn::Call& call) { ++fired[call.module.path() + point]; };
      };
      for (nn::ModuleBase* module : training.model->modules())
        module->add_hooks({count(" 0"), count(" 1"), count(" 2"), count(" 3"), false, false});
      for (int64_t step = 1; step <= 3; ++step) training.train_on(tokens(step));
      EXPECT_EQ(training.layout->gathered_units(), 0);
      EXPECT_LE(training.layout->peak_gathered_units(), 5);  // the root, and two for each pass
      return std::pair(weights_of(*training.model), fired);
    };
    EXPECT_TRUE(run(true) == run(false)) << microbatches << " microbatches";
  }
}

TEST_F(SpreadExperts, TenReplaysOfCombined1F1BAreIdenticalToEager) {
  Recipe recipe{.shard = {.ep = 2}, .step = {3, true, GraphMode::none}, .steps = 16, .adamw = nn::AdamWOptions{}};
  const MakeModel model = mixture(R"("num_hidden_layers": 2, "num_experts_per_tok": 4)");  // which cannot overflow
  const Outcome eager = train(job(), model, tokens, recipe);
  recipe.step.graph = GraphMode::step;
  EXPECT_EQ(count_launches("graph", [&] { EXPECT_TRUE(identical(train(job(), model, tokens, recipe), eager)); }), 15);
}

thread_local std::string pass;

/// Of the all-to-alls that a pass starts while its partner still has work: how many there are, and how many have some
/// of that work before the pass goes on. Forward i + 1 is the partner of backward i.
std::pair<int, int> hideable_and_hidden(const MakeModel& model, const nn::Batch& batch, const Recipe& recipe) {
  Training training(job(), model, recipe);
  training.train_on(batch);
  const auto leave = [](nn::Call& /*call*/) { pass.clear(); };
  training.model->add_hooks({[](nn::Call& call) { pass = fmt::format("f{}", call.microbatch.index); }, leave,
                             [](nn::Call& call) { pass = fmt::format("b{}", call.microbatch.index + 1); }, leave});
  const Trace trace(default_device(), [] { return pass; });
  training.train_on(batch);

  const std::vector<TraceEvent> events = trace.events();
  std::pair<int, int> counts;
  for (auto start = events.begin(); start != events.end(); ++start) {
    if (start->name != "all_to_all") continue;
    const auto next_work = [&](const std::string& label) {
      return std::find_if(start, events.end(), [&](const TraceEvent& event) {
        return event.label == label && event.stream == "compute" && event.name != "poison";
      });
    };
    const auto partner = next_work((start->label[0] == 'f' ? "b" : "f") + start->label.substr(1));
    counts.first += partner != events.end() ? 1 : 0;
    counts.second += partner < next_work(start->label) ? 1 : 0;
  }
  return counts;
}

TEST_F(SpreadExperts, EachAllToAllHasThePartnersWorkBeforeItsFirstUse) {
  for (const auto& [model, batch] : {std::pair{mixture(), tokens(1)}, {own_mixture(2, 0), points(1)}}) {
    for (const bool recompute : {false, true}) {
      const auto [hideable, hidden] = hideable_and_hidden(
          model, batch, {.shard = {.ep = 2}, .step = {3, true, GraphMode::none}, .recompute = recompute});
      EXPECT_GE(hideable, 2 * 3 * 4);  // two pairs, at least three layers, four all-to-alls in each
      EXPECT_EQ(hidden, hideable);
    }
    EXPECT_EQ(hideable_and_hidden(model, batch, {.shard = {.ep = 2}, .step = {3, false, GraphMode::none}}).second, 0);
  }
}

TEST_F(SpreadExperts, ABackwardWithNoPartnerFindsWeightsGradientsDuringItsAllToAll) {
  for (const bool overlap : {false, true}) {
    Training training(job(), mixture(R"("num_hidden_layers": 3, "num_experts_per_tok": 4)"),
                      {.shard = {.ep = 2}, .step = {1, overlap, GraphMode::none}});
    training.train_on(tokens(1));
    const Trace trace;
    training.train_on(tokens(1));
    std::string order;
    for (const TraceEvent& event : trace.events()) {
      const std::map<std::string, std::string> letters{{"all_to_all", "a"}, {"product_by_group", "w"}};
      if (letters.contains(event.name)) order += letters.at(event.name);
    }
    EXPECT_EQ(order, overlap ? "aaaaaaawawawawawaw" : "aaaaaaawwaawwaawwa");
  }
}

TEST_F(SpreadExperts, AreRefusedWhereEpDoesNotFit) {
  EXPECT_TRUE(fails_with("ep 2 does not divide the 3 experts",
                         [] { Training(job(), mixture(R"("num_experts": 3)"), {.shard = {.ep = 2}}); }));
  EXPECT_TRUE(fails_with("no nn::Experts", [] { Training(job(), decoder("llama"), {.shard = {.ep = 2}}); }));
}

}  // namespace
}  // namespace quern::testing

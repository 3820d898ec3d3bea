#include <quern/nn/lora.h>

#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

MakeModel adapted(const MakeModel& make_model, const std::vector<std::string>& targets) {
  return [=] {
    auto model = make_model();
    nn::apply_lora(*model, {.r = 4, .alpha = 6, .dropout = 0.1, .target_modules = targets});
    return model;
  };
}

/// The layout matches one rank, and recomputation, graphs and stress change no bit of it.
void expect_layout_trains(const MakeModel& model, const dist::ShardOptions& shard, const Outcome& expected) {
  const Outcome plain = train(job(), model, tokens, {.shard = shard, .step = {3, false, GraphMode::none}});
  EXPECT_TRUE(matches(plain, expected));
  const Recipe busy{.shard = shard, .step = {3, true, GraphMode::step}, .recompute = true, .stress = true};
  EXPECT_TRUE(identical(train(job(), model, tokens, busy), plain));
}

TEST(Lora, EveryStrategyMatchesOneRank) {
  const MakeModel model = adapted(decoder("llama"), {"q_proj", "v_proj", "up_proj", "down_proj"});
  const Outcome expected = reference(model, tokens);
  for (const dist::Strategy strategy : all_strategies) expect_layout_trains(model, {.strategy = strategy}, expected);
  for (const auto& [name, first] : expected.first)
    EXPECT_EQ(expected.last.at(name) != first, name.contains("lora_")) << name;
}

TEST(Lora, StagesMatchOneRankAlsoWhereSomeHaveNothingToTrain) {
  for (const char* target : {"all-linear", "0.mlp.c_fc", "3.attn.c_attn"}) {
    SCOPED_TRACE(target);
    const MakeModel model = adapted(decoder("gpt2"), {target});
    const int stages = job().size() % 2 == 0 ? 2 : job().size();
    const Outcome expected = reference(model, tokens);
    expect_layout_trains(model, {.pp = stages, .stage_keep_bytes = 0}, expected);
    if (stages == 2) expect_layout_trains(model, {.pp = 2, .virtual_stages = 2}, expected);
  }
}

TEST(Lora, SpreadExpertsMatchOneRank) {
  if (job().size() % 2 != 0) GTEST_SKIP() << "it needs an even number of ranks";
  // With the second, no gradient passes through the first three layers' experts.
  for (const char* target : {"all-linear", "3.self_attn.v_proj"}) {
    SCOPED_TRACE(target);
    const MakeModel model = adapted(mixture(), {target});
    const Outcome expected = reference(model, tokens);
    expect_layout_trains(model, {.ep = 2}, expected);
    if (job().size() == 4) expect_layout_trains(model, {.pp = 2, .ep = 2}, expected);
  }
}

TEST(Lora, GraphsCutIntoLayersChangeNoBitInBf16) {
  const MakeModel model = adapted(decoder("gpt2"), {"all-linear"});
  const dist::ShardOptions shard{.dtype = DType::bf16};
  const Outcome eager = train(job(), model, tokens, {.shard = shard});
  EXPECT_NE(eager.last, eager.first);
  EXPECT_TRUE(identical(train(job(), model, tokens, {.shard = shard, .step = {.graph = GraphMode::layer}}), eager));
}

}  // namespace
}  // namespace quern::testing

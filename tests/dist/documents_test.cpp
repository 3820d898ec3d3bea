#include "models.h"
#include "numerics.h"

namespace quern::testing {
namespace {

/// Two documents and perhaps padding, cut elsewhere in each sample and step. Only the second is scored, and
/// `first_seed` decides the tokens of the first.
MakeBatch packed(uint64_t first_seed) {
  return [first_seed](int64_t step) {
    const Shape shape{samples, 8};
    const std::vector<int32_t> firsts = random_ids(shape, first_seed, 0, 37).ints();
    std::vector<int32_t> inputs = random_ids(shape, 2 * step, 0, 37).ints();
    std::vector<int32_t> targets = random_ids(shape, 2 * step + 1, 0, 37).ints();
    std::vector<int32_t> positions(inputs.size());
    for (int64_t i = 0; i < shape.numel(); ++i) {
      const int64_t column = i % 8;
      const int64_t cut = 1 + (i / 8 + step) % 4;
      const bool padding = column >= 8 - i / 8 * step % 3;
      positions[i] = padding ? -1 : static_cast<int32_t>(column - (column < cut ? 0 : cut));
      if (column < cut || padding) {
        inputs[i] = firsts[i];
        targets[i] = -1;
      }
    }
    const auto on_host = [&](const std::vector<int32_t>& ids) { return Tensor::from_ints(ids, shape, Device::cpu); };
    return nn::Batch{on_host(inputs), on_host(targets), on_host(positions)};
  };
}

Recipe staged(dist::GraphMode graph, bool recompute) {
  return {.shard = {.pp = job().size()}, .step = {.microbatches = 3, .graph = graph}, .recompute = recompute};
}

TEST(PackedDocuments, ChangingAnUnscoredFirstOneChangesNothingOnAnyStageOrUnderAGraph) {
  for (const char* family : {"llama", "gpt2"}) {
    const MakeModel model = decoder(family);
    const Outcome eager = train(job(), model, packed(100), staged(dist::GraphMode::none, false));
    EXPECT_TRUE(matches(eager, reference(model, packed(100)))) << family;
    EXPECT_TRUE(identical(train(job(), model, packed(100), staged(dist::GraphMode::step, true)), eager)) << family;
    EXPECT_TRUE(matches(train(job(), model, packed(200), staged(dist::GraphMode::step, false)), eager)) << family;
  }
}

// On a GPU these are cuDNN's two ways. Its backward need not repeat, so the weights stay as they are.
TEST(PackedDocuments, GiveTheSameLossesInBf16WhateverTheFirstOneHolds) {
  const MakeModel model = decoder("llama", R"("head_dim": 16)");
  Recipe recipe = staged(dist::GraphMode::step, false);
  recipe.shard.dtype = DType::bf16;
  recipe.sgd.lr = 0;
  for (const bool deterministic : {true, false}) {
    const Override mode(settings().deterministic, deterministic);
    const Outcome one = train(job(), model, packed(100), recipe);
    const Outcome other = train(job(), model, packed(200), recipe);
    for (size_t i = 0; i < one.reports.size(); ++i) EXPECT_EQ(one.reports[i].loss, other.reports[i].loss) << i;
  }
}

TEST(PackedDocuments, AreNotKeptApartWithoutPositions) {
  const auto loss = [](uint64_t first_seed, bool masked) {
    nn::Batch batch = packed(first_seed)(1);
    if (!masked) batch.positions = {};
    const Training training(job(), decoder("llama"), staged(dist::GraphMode::none, false));
    return training.step->evaluate(batch).loss;
  };
  EXPECT_EQ(loss(100, true), loss(200, true));
  EXPECT_GT(std::abs(loss(100, false) / loss(200, false) - 1), 1e-4);
}

TEST(PackedDocuments, MayComeAndGoBetweenTheStepsOfAGraph) {
  const MakeBatch mixed = [](int64_t step) { return step <= 3 || step > 6 ? tokens(step) : packed(100)(step); };
  const auto run = [&](dist::GraphMode graph) {
    return train(job(), decoder("llama"), mixed, {.step = {.graph = graph}, .steps = 7});
  };
  EXPECT_TRUE(identical(run(dist::GraphMode::step), run(dist::GraphMode::none)));
}

TEST(PackedDocuments, WithPaddingTrainSpreadExpertsAsOnOneRank) {
  const MakeModel model = mixture(R"("num_experts": 12)");
  const Recipe recipe{.shard = {.ep = job().size()}, .step = {.microbatches = 2, .graph = dist::GraphMode::step}};
  EXPECT_TRUE(matches(train(job(), model, packed(100), recipe), reference(model, packed(100))));
}

}  // namespace
}  // namespace quern::testing

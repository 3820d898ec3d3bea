#include <algorithm>

#include <quern/nn/generate.h>
#include <quern/nn/hf/weights.h>
#include <quern/nn/models/kv_cache.h>

#include "fixtures.h"
#include "numerics.h"

namespace quern::nn {
namespace {

using testing::fails_with;
using Ids = std::vector<int32_t>;

std::unique_ptr<Decoder> pretrained(const char* family, DType dtype = DType::f32) {
  auto model = std::make_unique<Decoder>(testing::config_in(testing::fixture(family)));
  initialize(*model, {default_device(), dtype});
  hf::load_weights(*model, testing::fixture(family));
  return model;
}

/// Without a cache.
Tensor next_logits(Decoder& model, const Ids& text) {
  const Evaluation evaluation;
  const int64_t length = std::ssize(text);
  return reshape(slice(model({Tensor::from_ints(text, {1, length})}), 1, length - 1, length), {-1});
}

int32_t likeliest(Decoder& model, const Ids& text) { return argmax(next_logits(model, text), 0).ints().front(); }

class Cache : public testing::StressedTest, public ::testing::WithParamInterface<const char*> {};

TEST_P(Cache, GivesTheLogitsOfTheWholeSequence) {
  const auto model = pretrained(GetParam());
  const Tensor ids = testing::fixed_ids({2, 12}, 0, 20);
  const Evaluation evaluation;
  const Tensor expected = (*model)({ids});
  KvCache cache;
  for (const int64_t end : {2, 3, 4, 5, 9, 10, 11, 12}) {
    const Tensor logits = (*model)({.inputs = slice(ids, 1, cache.length(), end), .cache = &cache});
    EXPECT_TRUE(testing::close(logits, slice(expected, 1, end - 1, end), 1e-5)) << "after " << end << " tokens";
  }
}

TEST_P(Cache, GivesTheGreedyTextOfTheWholeSequence) {
  const auto model = pretrained(GetParam());
  Ids text{3};
  for (const int32_t token : generate(*model, text, {.max_tokens = 8})) {
    EXPECT_EQ(token, likeliest(*model, text));
    text.push_back(token);
  }
  EXPECT_EQ(text.size(), 9);
  EXPECT_EQ(generate(*pretrained(GetParam(), DType::bf16), text, {.max_tokens = 3}).size(), 3);
}

INSTANTIATE_TEST_SUITE_P(Family, Cache, ::testing::ValuesIn(testing::fixture_names),
                         [](const auto& test) { return test.param; });

TEST(Generation, FollowsItsSeedAndStopsWhereItIsTold) {
  const auto model = pretrained("llama");
  const Ids prompt{1, 2, 3};
  GenerateOptions options{.max_tokens = 12, .temperature = 5, .seed = 1};
  const Ids text = generate(*model, prompt, options);
  EXPECT_EQ(generate(*model, prompt, options), text);
  EXPECT_NE(generate(*model, prompt, {.max_tokens = 12, .temperature = 5, .seed = 2}), text);

  Ids streamed;
  options.on_token = [&](int32_t token) {
    streamed.push_back(token);
    return streamed.size() < 4;
  };
  EXPECT_EQ(generate(*model, prompt, options), Ids(text.begin(), text.begin() + 4));
  EXPECT_EQ(streamed, Ids(text.begin(), text.begin() + 4));

  options.on_token = {};
  options.stop_tokens = {-1, text[6]};
  EXPECT_EQ(generate(*model, prompt, options), Ids(text.begin(), std::ranges::find(text, text[6])));
}

TEST(Generation, DrawsAllowedTokensAsOftenAsTheirTemperedProbabilitiesSay) {
  constexpr int draws = 1000;
  const auto model = pretrained("llama");
  const Tensor logits = slice(next_logits(*model, {1}), 0, 0, 4);
  const double temperature = (max(logits, 0) - min(logits, 0)).item() / 2;
  const std::vector<float> chances = softmax(logits / temperature).values();
  std::vector<double> shares(4);
  for (uint64_t seed = 0; seed < draws; ++seed) {
    const GenerateOptions options{.max_tokens = 1, .temperature = temperature, .seed = seed, .vocab_size = 4};
    shares.at(generate(*model, Ids{1}, options).front()) += 1.0 / draws;
  }
  for (size_t i = 0; i < shares.size(); ++i) EXPECT_NEAR(shares[i], chances[i], 0.05) << "token " << i;
}

TEST(Generation, GoesOnFromTheLaterHalfOfTheLearnedPositions) {
  const auto model = pretrained("gpt2");
  const int64_t limit = model->config().max_positions;
  Ids text = testing::random_ids({limit + 3}, 1, 0, 20).ints();
  int64_t seen = limit;
  for (const int32_t token : generate(*model, text, {.max_tokens = limit})) {
    EXPECT_EQ(token, likeliest(*model, Ids(text.end() - seen, text.end())));
    text.push_back(token);
    seen = seen == limit ? (limit + 1) / 2 : seen + 1;
  }
  EXPECT_EQ(text.size(), 2 * limit + 3);
  EXPECT_TRUE(fails_with("positions", [&] { generate(*model, text, {.window = limit + 1}); }));
}

TEST(Generation, RefusesWhatMakesNoSense) {
  const auto model = pretrained("llama");
  EXPECT_TRUE(fails_with("at least one token", [&] { generate(*model, {}); }));
  EXPECT_TRUE(fails_with("-1", [&] { generate(*model, Ids{1}, {.temperature = -1}); }));
  KvCache cache;
  EXPECT_TRUE(fails_with("Evaluation", [&] { (*model)({.inputs = Tensor::from_ints({1}, {1, 1}), .cache = &cache}); }));
  const Parameter last = model->parameters().back();
  last.assign(Tensor::full(last.shape(), NAN));
  EXPECT_TRUE(fails_with("not finite", [&] { generate(*model, Ids{1}); }));
}

}  // namespace
}  // namespace quern::nn

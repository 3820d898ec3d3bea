// Choosing, counting and sending to ranks, against plain loops.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <quern/autograd/experts.h>

#include "op_case.h"

namespace quern::testing {
namespace {

using Ints = std::vector<int32_t>;
using Routing = StressedTest;

TEST_F(Routing, LogitsOfBf16InputsAreNotRounded) {
  const Tensor x = fixed_values({50, 72}, 1);
  const Tensor weight = fixed_values({16, 72}, 2);
  const Tensor logits = router_logits(cast(x, DType::bf16), cast(weight, DType::bf16));
  EXPECT_EQ(logits.dtype(), DType::f32);
  EXPECT_TRUE(agrees(logits, matmul(x, transpose(weight)), f32_tolerance));
}

INSTANTIATE_TEST_SUITE_P(Router, OpTest,
                         ::testing::Values(OpCase{"logits",
                                                  {{{9, 7}}, {{5, 7}}},
                                                  [](const Tensors& x) { return router_logits(x[0], x[1]); },
                                                  [](const Tensors& x) { return matmul(x[0], transpose(x[1])); }}),
                         OpTest::name);

TEST_F(Routing, TopKIsAStableSortOfEachRow) {
  constexpr int64_t rows = 19;
  for (const auto& [width, k] : {std::pair{1, 1}, {7, 7}, {64, 8}, {1500, 40}}) {
    const Tensor scores = cast(fixed_ids({rows, width}, -20, 20), DType::f32);  // with many ties
    const std::vector<float> values = scores.values();
    Ints expected;
    for (int64_t row = 0; row < rows; ++row) {
      Ints order(width);
      std::ranges::iota(order, 0);
      std::ranges::stable_sort(order, std::greater(), [&, at = row * width](int32_t i) { return values[at + i]; });
      expected.insert(expected.end(), order.begin(), order.begin() + k);
    }
    EXPECT_EQ(top_k(scores, k).ints(), expected) << width;
  }
}

TEST_F(Routing, TopKIsDistinctWhateverTheScores) {
  const Tensor scores = Tensor::from({NAN, NAN, -NAN, NAN,           //
                                      NAN, -INFINITY, 1, -INFINITY,  //
                                      -0.F, 0.F, INFINITY, -1e-30F},
                                     {3, 4});
  EXPECT_EQ(top_k(scores, 4).ints(), (Ints{0, 1, 2, 3, 2, 1, 3, 0, 2, 0, 1, 3}));
}

TEST_F(Routing, CountsAreExact) {
  constexpr int64_t width = 5003;
  for (const int32_t limit : {3, 1500}) {
    const Tensor ids = fixed_ids({3, width}, -2, limit);
    Ints expected(size_t{3} * limit);
    for (int64_t i = 0; const int32_t id : ids.ints()) {
      if (id >= 0) ++expected[i / width * limit + id];
      ++i;
    }
    EXPECT_EQ(count_ids(ids, limit).ints(), expected);
  }
  EXPECT_EQ(count_ids(fixed_ids({1, 0}, 0, 1), 2).ints(), (Ints{0, 0}));
}

TEST_F(Routing, EachRankGetsATokenOnceAndInOrderWhileItsRowsLast) {
  constexpr int64_t tokens = 701;
  constexpr int64_t k = 3;
  constexpr int32_t ranks = 5;  // the last gets nothing
  constexpr int32_t each = 4;
  const Tensor chosen = fixed_ids({tokens, k}, -1, (ranks - 1) * each);
  const Ints ids = chosen.ints();
  const Tensor numbers = unsqueeze(cast(arange(tokens), DType::f32) + 1, 1);
  for (const int64_t capacity : {int64_t{1}, int64_t{385}, tokens}) {
    Ints local(ranks * capacity * k, -1);
    std::vector<float> sent(ranks * capacity);
    Ints needed(ranks);
    for (int64_t i = 0; i < ranks * tokens; ++i) {
      const int64_t rank = i / tokens;
      const int64_t token = i % tokens;
      Ints row(ids.begin() + token * k, ids.begin() + (token + 1) * k);
      for (int32_t& id : row) id = id >= 0 && id / each == rank ? id % each : -1;
      const auto pairs = static_cast<int32_t>(k - std::ranges::count(row, -1));
      if (pairs == 0 || needed[rank]++ >= capacity) continue;
      const int64_t place = rank * capacity + needed[rank] - 1;
      std::ranges::copy(row, local.begin() + place * k);
      sent[place] = static_cast<float>(token + 1);
    }
    const RankRoutes routes = route_to_ranks(chosen, ranks, each, capacity);
    EXPECT_EQ(routes.chosen.shape(), (Shape{ranks * capacity, k}));
    EXPECT_EQ(routes.chosen.ints(), local);
    EXPECT_EQ(routes.tokens.ints(), needed);
    EXPECT_EQ(spread(numbers, routes).values(), sent);
  }
}

TEST_F(Routing, CollectSumsInF32AndReadsNoPadding) {
  const RankRoutes routes = route_to_ranks(Tensor::from_ints({2, 1, 0, -1, -1, -1}, {2, 3}), 3, 1, 2);
  const Tensor y = cast(Tensor::from({256, NAN, 1, NAN, 1, NAN}, {6, 1}), DType::bf16);
  EXPECT_EQ(collect(y, routes).values(), (std::vector<float>{258, 0}));
}

TEST_F(Routing, BadInputIsAnError) {
  const Tensor ids = Tensor::from_ints({0, 4}, {2, 1});
  EXPECT_TRUE(fails_with("cannot choose 3", [] { top_k(fixed_values({2, 2}, 1), 3); }));
  EXPECT_TRUE(fails_with("index 4 is out of range", [&] { count_ids(ids, 4).ints(); }));
  EXPECT_TRUE(
      fails_with("route_to_ranks: index 4 is out of range", [&] { route_to_ranks(ids, 2, 2, 2).tokens.ints(); }));
  EXPECT_TRUE(fails_with("must all be positive", [&] { route_to_ranks(ids, 2, 4, 0); }));
  EXPECT_TRUE(fails_with("of 2 rows", [&] { spread(fixed_values({3, 2}, 1), route_to_ranks(ids, 2, 4, 2)); }));
}

constexpr int64_t token_count = 9;

/// Six ranks, of which some overflow and some have padding.
RankRoutes fixed_routes() { return route_to_ranks(fixed_ids({token_count, 5}, -1, 12), 6, 2, 5); }

/// [rows, tokens], with 1 where a row holds a token.
Tensor spreading_matrix() {
  const RankRoutes routes = fixed_routes();
  std::vector<float> ones(routes.sources.numel() * token_count);
  for (int64_t row = 0; const int32_t source : routes.sources.ints()) {
    if (source >= 0) ones[row * token_count + source / routes.places.size(1)] = 1;
    ++row;
  }
  return Tensor::from(ones, {routes.sources.numel(), token_count});
}

INSTANTIATE_TEST_SUITE_P(Ranks, OpTest,
                         ::testing::Values(OpCase{"spread",
                                                  {{{token_count, 19}}},
                                                  [](const Tensors& x) { return spread(x[0], fixed_routes()); },
                                                  [](const Tensors& x) { return matmul(spreading_matrix(), x[0]); }},
                                           OpCase{"collect",
                                                  {{{30, 16}}},
                                                  [](const Tensors& x) { return collect(x[0], fixed_routes()); },
                                                  [](const Tensors& x) {
                                                    return matmul(transpose(spreading_matrix()), x[0]);
                                                  }}),
                         OpTest::name);

}  // namespace
}  // namespace quern::testing

// Walks the combinations of settings that the job's ranks allow.
#include <algorithm>
#include <random>
#include <set>

#include <fmt/ranges.h>

#include "models.h"

namespace quern::testing {
namespace {

using dist::GraphMode;

enum Setting : uint8_t { sharding, dp_replicate, ep, pp, virtual_stages, precision, overlap, recompute, graph, stress };
/// A choice for each setting. Those before `overlap` make the layout, and the rest may change no bit.
using Choices = std::array<int, 10>;
constexpr Choices options{5, 2, 3, 3, 2, 2, 2, 2, 3, 2};

Recipe recipe_of(const Choices& c) {
  // The fifth way to shard is the fourth, where a stage has no room to keep its weights gathered.
  return {.shard = {.strategy = all_strategies.at(std::min(c[sharding], 3)),
                    .dp_replicate = 1 << c[dp_replicate],
                    .pp = 1 << c[pp],
                    .virtual_stages = 1 << c[virtual_stages],
                    .ep = 1 << c[ep],
                    .stage_keep_bytes = c[sharding] == 4 ? 0 : 1 << 30,
                    .dtype = c[precision] == 0 ? DType::f32 : DType::bf16},
          .step = {3, c[overlap] == 1, std::array{GraphMode::none, GraphMode::step, GraphMode::layer}.at(c[graph])},
          .recompute = c[recompute] == 1,
          .stress = c[stress] == 1};
}

std::vector<Choices> every_combination() {
  std::vector<Choices> all(1);
  for (size_t setting = 0; setting < options.size(); ++setting) {
    for (Choices choices : std::vector(all)) {
      while (++choices[setting] < options[setting]) all.push_back(choices);
    }
  }
  std::erase_if(all, [](const Choices& c) { return job().size() % (1 << (c[dp_replicate] + c[ep] + c[pp])) != 0; });
  return all;
}

/// Greedily, from a seeded order. Overlap counts only where there is an all-to-all, and virtual stages in a pipeline.
std::vector<Choices> every_pair() {
  std::vector<Choices> candidates = every_combination();
  std::ranges::shuffle(candidates, std::mt19937(1));
  std::set<std::array<int, 4>> covered;
  const auto new_pairs = [&](const Choices& c) {
    const auto idle = [&](int s) {
      return c[s] == 1 && ((s == overlap && c[ep] == 0) || (s == virtual_stages && c[pp] == 0));
    };
    std::vector<std::array<int, 4>> pairs;
    for (int a = 0; a < std::ssize(c); ++a) {
      for (int b = 0; b < a; ++b) {
        if (!idle(a) && !idle(b) && !covered.contains({a, c[a], b, c[b]})) pairs.push_back({a, c[a], b, c[b]});
      }
    }
    return pairs;
  };
  std::vector<Choices> chosen;
  for (const size_t wanted : {40, 25, 12, 6, 3, 1}) {
    for (size_t i = 0; i < (wanted > 1 ? std::min<size_t>(candidates.size(), 500) : candidates.size()); ++i) {
      const auto pairs = new_pairs(candidates[i]);
      if (pairs.size() < wanted) continue;
      covered.insert(pairs.begin(), pairs.end());
      chosen.push_back(candidates[i]);
    }
  }
  return chosen;
}

void walk(std::vector<Choices> combinations) {
  const MakeModel model = mixture(R"("num_hidden_layers": 6)");
  const Outcome expected = reference(model, tokens);
  std::ranges::sort(combinations);
  std::pair<std::optional<Choices>, Outcome> plain;
  for (size_t done = 0; const Choices& choices : combinations) {
    SCOPED_TRACE(fmt::format("choices {}", choices));
    Choices layout = choices;
    std::fill(layout.begin() + overlap, layout.end(), 0);
    if (plain.first != layout) {
      plain = {layout, train(job(), model, tokens, recipe_of(layout))};
      if (layout[precision] == 0) {
        EXPECT_TRUE(matches(plain.second, expected));
      } else {
        // Rounding reroutes a few tokens, so bf16 can only be held to the loss, and to its own precision.
        EXPECT_NEAR(plain.second.reports.back().loss / expected.reports.back().loss, 1, 0x1p-6);
      }
    }
    if (choices != layout) {
      EXPECT_TRUE(identical(train(job(), model, tokens, recipe_of(choices)), plain.second));
    }
    ++done;
    if ((done % 200 == 0 || done == combinations.size()) && job().rank() == 0)
      fmt::print(stderr, "{} of {} combinations on {} ranks\n", done, combinations.size(), job().size());
  }
}

TEST(Layouts, EveryPairOfSettingsMatchesOneRank) { walk(every_pair()); }

TEST(Layouts, DISABLED_EveryCombinationMatchesOneRank) { walk(every_combination()); }

TEST(Layouts, TwoStagesWithSpreadExpertsOverlapAndOneGraphMatchOneRank) {
  const Recipe recipe{.shard = {.pp = 2, .ep = 2}, .step = {3, true, GraphMode::step}, .steps = 6};
  Outcome outcome;
  EXPECT_GE(count_launches("graph", [&] { outcome = train(job(), mixture(), tokens, recipe); }), 2);
  EXPECT_TRUE(matches(outcome, reference(mixture(), tokens, recipe)));
}

}  // namespace
}  // namespace quern::testing

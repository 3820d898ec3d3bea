// Walks the keys of a layout through the table of refusals. tests/dist/layouts_test.cpp trains what is accepted.
#include <optional>

#include <fmt/ranges.h>

#include "../scratch_folder.h"

namespace quern::trainers {
namespace {

using Words = std::vector<std::string>;

constexpr int layers = 4;
constexpr int batch = 12;

/// Every way to give each key one of its values, as overrides.
std::vector<Words> product(const std::vector<std::pair<std::string, Words>>& keys) {
  std::vector<Words> all(1);
  for (const auto& [key, values] : keys) {
    for (const Words& start : std::exchange(all, {})) {
      for (const std::string& value : values) all.emplace_back(start).push_back(fmt::format("{}={}", key, value));
    }
  }
  return all;
}

struct Layout {
  int experts = 4;
  int pp = 1;
  int virtual_stages = 1;
  int ep = 1;
  int dp_replicate = 1;

  Words words() const {
    return {fmt::format("model={{num_hidden_layers: {}, model_type: {}}}", layers,
                        experts > 0 ? fmt::format("mixtral, num_local_experts: {}", experts) : "llama"),
            fmt::format("parallelism={{pp: {}, virtual_stages: {}, ep: {}, dp_replicate: {}}}", pp, virtual_stages, ep,
                        dp_replicate),
            fmt::format("training.global_batch_size={}", batch)};
  }

  /// The keys at fault on any number of ranks.
  Words misfits_of_model() const {
    if (ep > 1 && (experts == 0 || experts % ep != 0)) return {"parallelism.ep"};
    if (pp > 1 && pp * virtual_stages > layers) return {"parallelism.pp", "parallelism.virtual_stages"};
    return {};
  }

  Words misfits_on(int ranks) const {
    if (ranks % (pp * ep * dp_replicate) != 0) return {"parallelism.pp", "parallelism.ep", "parallelism.dp_replicate"};
    if (batch % (ranks / pp) != 0) return {"training.global_batch_size"};
    return {};
  }
};

void expect_verdict(const Words& misfits, const std::function<void()>& check) {
  if (misfits.empty()) {
    EXPECT_NO_THROW(check());
  }
  for (const std::string& key : misfits) EXPECT_THAT(check, refused_with(key + " is "));
}

class Combinations : public InScratchFolder {
 protected:
  static void walk(const Layout& layout, Words words, const std::vector<int>& world_sizes) {
    words.append_range(layout.words());
    SCOPED_TRACE(fmt::format("{}", fmt::join(words, " ")));
    std::optional<Config> config;
    expect_verdict(layout.misfits_of_model(), [&] { config = load(words); });
    if (!config) return;
    for (const int ranks : world_sizes) {
      SCOPED_TRACE(fmt::format("on {} ranks", ranks));
      expect_verdict(layout.misfits_on(ranks), [&] { check_combinations(*config, {.world_size = ranks}); });
    }
  }
};

TEST_F(Combinations, ALayoutIsRefusedWithItsKeysJustWhereItDoesNotFitTheModelOrTheRanks) {
  for (const int experts : {0, 4}) {
    for (const int pp : {1, 2, 3, 5}) {
      for (const int virtual_stages : {1, 2, 5}) {
        for (const int ep : {1, 2, 3, 4}) {
          for (const int copies : {1, 2}) walk({experts, pp, virtual_stages, ep, copies}, {}, {1, 2, 3, 4, 6, 8, 16});
        }
      }
    }
  }
}

TEST_F(Combinations, ShardingOverlapRecomputationPrecisionAndGraphsChangeNoVerdict) {
  for (const Words& modes :
       product({{"parallelism.sharding", {"no_shard", "optim", "optim_grads", "optim_grads_params"}},
                {"parallelism.overlap", {"true", "false"}},
                {"training.recompute", {"none", "selective", "full"}},
                {"training.precision", {"fp32", "bf16", "fp8"}},
                {"training.cuda_graph", {"auto", "step", "layer", "none"}}})) {
    for (const Layout& layout : {Layout{}, {.pp = 2}, {.ep = 2}, {.pp = 2, .virtual_stages = 2, .ep = 2}}) {
      walk(layout, modes, {1, 4});
    }
  }
}

}  // namespace
}  // namespace quern::trainers

// Trains one model under any layout, for comparing with one rank. Every rank of the job runs every test.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <quern/dist/step.h>

#include "compare.h"

namespace quern::testing {

const dist::World& job();

class OnTwoRanks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (job().size() != 2) GTEST_SKIP() << "it is for 2 ranks";
  }

  int rank = job().rank();
};

using MakeModel = std::function<std::unique_ptr<nn::Model>()>;
/// All ranks' samples of a step.
using MakeBatch = std::function<nn::Batch(int64_t step)>;
using Weights = std::map<std::string, std::vector<float>>;

struct Recipe {
  dist::ShardOptions shard;
  dist::StepOptions step{.graph = dist::GraphMode::none};
  bool recompute = false;
  bool stress = false;
  int64_t steps = 4;
  nn::SgdOptions sgd{.lr = 0.1};
  std::optional<nn::AdamWOptions> adamw;  ///< instead of `sgd`
};

/// A model on its ranks, between steps.
struct Training {
  Training(const dist::World& world, const MakeModel& make_model, const Recipe& recipe);

  /// This rank's share.
  nn::Batch share_of(const nn::Batch& whole) const;
  dist::StepReport train_on(const nn::Batch& whole) const { return (*step)(share_of(whole)).read(); }

  Override<bool> stress;
  std::unique_ptr<nn::Model> model;
  std::shared_ptr<dist::ShardedModel> layout;
  std::unique_ptr<nn::Optimizer> optimizer;
  std::unique_ptr<dist::Step> step;
};

struct Outcome {
  Weights first;
  Weights last;
  std::vector<dist::StepReport> reports;
};

Weights weights_of(nn::ModuleBase& model);
Weights gradients_of(nn::ModuleBase& model);
Outcome train(const dist::World& world, const MakeModel& make_model, const MakeBatch& make_batch, const Recipe& recipe);
/// One rank, eagerly and in one piece, with the recipe's optimizer.
Outcome reference(const MakeModel& make_model, const MakeBatch& make_batch, const Recipe& recipe = {});

/// Each tensor agrees to 1e-4.
::testing::AssertionResult matches(const Weights& actual, const Weights& expected);
/// Each tensor's update agrees to 1e-4, beyond the rounding of the weights, and so does all that the steps report.
::testing::AssertionResult matches(const Outcome& actual, const Outcome& expected);
::testing::AssertionResult identical(const Outcome& actual, const Outcome& expected);

/// How many launches of that name `work` makes.
int64_t count_launches(std::string_view name, const std::function<void()>& work);

inline constexpr std::array all_strategies{dist::Strategy::no_shard, dist::Strategy::optim, dist::Strategy::optim_grads,
                                           dist::Strategy::optim_grads_params};

}  // namespace quern::testing

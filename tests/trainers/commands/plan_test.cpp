#include <sstream>

#include <fmt/format.h>

#include "run_train.h"

namespace quern::testing {
namespace {

struct Row {
  double weights = 0, gradients = 0, optimizer = 0, activations = 0, peak = 0;
  double gathers = 0, reductions = 0, all_to_all = 0, pipeline = 0;
};

class PlanTest : public TrainTest {
 protected:
  /// One byte for each of the weights of "big.yaml", in GiB: 8 blocks of 1/16, and two tables of 1/16.
  static constexpr double weights = 0.625;
  static constexpr double rounding = 0.011;

  PlanTest() {
    write("big.yaml", R"(
model: {model_type: llama, vocab_size: 32768, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 8,
        num_attention_heads: 16, num_key_value_heads: 16}
data: {train: absent.bin, seq_len: 4096}
training: {steps: 1, global_batch_size: 64, micro_batch_size: 1}
optimizer: {lr: 1e-3}
)");
  }

  Finished plan(const std::string& words) const { return command("plan " + words); }

  std::vector<Row> stages(const std::string& words) const {
    const Finished finished = plan(words);
    EXPECT_EQ(finished.status, 0) << finished.output;
    std::vector<Row> rows;
    std::istringstream lines(finished.output);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream cells(line);
      Row row;
      if (int stage = 0; cells >> stage >> row.weights >> row.gradients >> row.optimizer >> row.activations >>
                         row.peak >> row.gathers >> row.reductions >> row.all_to_all >> row.pipeline) {
        rows.push_back(row);
      }
    }
    return rows;
  }
};

TEST_F(PlanTest, ShardsDivideTheStateAndEveryMicrobatchIsReduced) {
  for (const int ranks : {1, 4}) {
    const Row row = stages(fmt::format("big.yaml --world-size {}", ranks)).at(0);
    EXPECT_NEAR(row.weights, (4 + 2) * weights / ranks, rounding);
    EXPECT_NEAR(row.gradients, 4 * weights / ranks, rounding);
    EXPECT_NEAR(row.optimizer, 8 * weights / ranks, rounding);
    EXPECT_NEAR(row.reductions, 64.0 / ranks * 4 * weights * (ranks - 1) / ranks, rounding);
    EXPECT_EQ(row.gathers > 0, ranks > 1);
  }
}

TEST_F(PlanTest, RecomputationSavesActivations) {
  EXPECT_LT(stages("big.yaml training.recompute=full").at(0).activations, stages("big.yaml").at(0).activations / 2);
}

TEST_F(PlanTest, EarlierStagesHoldMoreMicrobatches) {
  const std::vector<Row> rows = stages("big.yaml --world-size 4 parallelism.pp=4");
  ASSERT_EQ(rows.size(), 4);
  EXPECT_GT(rows[0].activations, rows[2].activations);
  EXPECT_GE(rows[0].pipeline, 64 * 4096.0 * 2048 * 2 / (1 << 30) - rounding);
}

TEST_F(PlanTest, EvenStagesHaveTheBubbleOfOneForwardOneBackward) {
  // With so small a head, each of the 4 stages is idle for 3 turns in 9 + 3.
  EXPECT_TRUE(says_once(plan("big.yaml --world-size 4 parallelism.pp=4 model.vocab_size=8 "
                             "training.global_batch_size=9"),
                        0, "pipeline bubble: 25.0%"));
}

TEST_F(PlanTest, SpreadExpertsSendTokens) {
  const std::string moe =
      std::filesystem::absolute("configs/qwen3-30b-a3b.yaml").string() + " --world-size 16 model.num_hidden_layers=4";
  EXPECT_GT(stages(moe).at(0).all_to_all, 0);
  EXPECT_EQ(stages(moe + " parallelism.ep=1").at(0).all_to_all, 0);
}

TEST_F(PlanTest, TheShippedConfigsFit) {
  for (const auto& [name, ranks] : {std::pair{"llama3-8b", 8}, {"qwen3-30b-a3b", 16}, {"deepseek-v3", 1024}}) {
    const std::string configs = std::filesystem::absolute("configs");
    EXPECT_TRUE(says_once(plan(fmt::format("{}/{}.yaml --world-size {}", configs, name, ranks)), 0, "\nfits: "));
  }
}

TEST_F(PlanTest, SaysWhatDoesNotFitAndRefusesWhatCannotRun) {
  EXPECT_TRUE(says_once(plan("big.yaml --memory-gib 12"), 0, "does not fit: stage 0"));
  EXPECT_TRUE(says_once(plan("run.yaml data.train=absent"), 2, "without model.vocab_size or data.tokenizer"));
  EXPECT_TRUE(says_once(plan("run.yaml data.train=absent.txt"), 0, "\nfits: "));
  EXPECT_TRUE(says_once(plan("big.yaml --memory-gib 0"), 2, "--memory-gib is 0"));
  EXPECT_TRUE(says_once(plan("big.yaml --world-size 0"), 2, "--world-size is 0"));
  EXPECT_TRUE(says_once(plan("big.yaml --world-size 3"), 2, "a multiple of the number of ranks"));
  EXPECT_TRUE(says_once(plan("big.yaml training.global_batch_size=1000000"), 2, "1000000 microbatches"));
}

}  // namespace
}  // namespace quern::testing

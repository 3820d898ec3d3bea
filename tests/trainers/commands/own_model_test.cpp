#include <gmock/gmock.h>

#include "run_train.h"

namespace quern::testing {
namespace {

class OwnModel : public TrainTest {
 protected:
  OwnModel() {
    write("own.yaml", R"(model: {model_type: glances, width: 16}
data: {train: text.txt, validation_fraction: 0.05, seq_len: 16}
training: {steps: 6, global_batch_size: 12, micro_batch_size: 3, precision: fp32}
optimizer: {lr: 1e-2}
lr_scheduler: {type: constant}
logging: {interval: 1}
run: {dir: runs/run}
)");
  }

  Finished own(const std::string& words = "", int ranks = 1) const {
    return shell(launcher(ranks, "examples/own_model") + " own.yaml " + words);
  }
};

TEST_F(OwnModel, ResumesOnAPipelineWithTheLossAndTheMetricOfOneRank) {
  ASSERT_TRUE(says_once(own("run.dir=one"), 0, "finished 6 steps"));
  ASSERT_TRUE(says_once(own("training.steps=3", 2), 0, "finished 3 steps"));
  ASSERT_TRUE(says_once(own("parallelism.pp=2", 2), 0, "resuming from step 3"));
  const auto one = metrics("one");
  const auto several = metrics();
  ASSERT_EQ(several.size(), 6);
  for (size_t i = 0; i < 6; ++i) EXPECT_NEAR(several[i].at("train/loss"), one[i].at("train/loss"), 1e-4) << i;
  // Rank 0 writes it, though only the second stage has it; the last microbatch there is that of one rank.
  for (size_t i = 3; i < 6; ++i)
    EXPECT_NEAR(several[i].at("last_block/activity"), one[i].at("last_block/activity"), 1e-4) << i;
  EXPECT_TRUE(says_once(own("model.depth=3"), 2, "model.depth"));
  EXPECT_TRUE(says_once(command("export runs/run out"), 2, "holds a registered model, glances"));
}

TEST_F(OwnModel, ItsKeysAreAsStrictAsAnyOthers) {
  EXPECT_TRUE(says_once(own("model.dept=3"), 2, "model.depth"));
  EXPECT_TRUE(says_once(own("model.depth=2.5"), 2, "model.depth must be an integer"));
  EXPECT_TRUE(says_once(own("model.hidden_size=8"), 2, "model.hidden_size is not a key"));
  EXPECT_TRUE(says_once(own("checkpoint.export_hf=true"), 2, "a registered model"));
  EXPECT_FALSE(exists(folder / "runs"));
}

}  // namespace
}  // namespace quern::testing

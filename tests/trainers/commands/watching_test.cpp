#include <gmock/gmock.h>

#include "run_train.h"

namespace quern::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Watching = TrainTest;

TEST_F(Watching, OneRankWritesEventsAndALauncherGetsPlainLines) {
  const Finished finished = shell("TERM=xterm " + launcher(2) + " run.yaml");
  ASSERT_EQ(finished.status, 0) << finished.output;
  EXPECT_THAT(finished.output, HasSubstr("| loss "));
  EXPECT_THAT(finished.output, Not(HasSubstr("\x1b")));
  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder / "runs/run/tensorboard"),
                                                 {});
  ASSERT_EQ(files.size(), 1);
  EXPECT_THAT(read(files[0]), HasSubstr("train/loss"));
}

TEST_F(Watching, ARunWithoutEventsStillHasAReport) {
  ASSERT_EQ(train("logging.tensorboard=false").status, 0);
  EXPECT_FALSE(exists(folder / "runs/run/tensorboard"));
  EXPECT_TRUE(says_once(command("report runs/run"), 0, "wrote report.html"));
  EXPECT_THAT(read("report.html"), HasSubstr(R"("name":"run")"));
  EXPECT_TRUE(says_once(command("report runs --out other.html"), 2, "runs holds no metrics.jsonl"));
}

}  // namespace
}  // namespace quern::testing

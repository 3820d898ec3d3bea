#include <cstdlib>

#include <gtest/gtest.h>
#include <unistd.h>

#include <quern/trainers/command_line.h>
#include <quern/trainers/trainer.h>

#include "scratch.h"

namespace quern::trainers {
namespace {

/// In a process of its own, since it takes over the signals and the output.
int train_with(const Callbacks& callbacks, const testing::Scratch& folder = {}, int steps = 3) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::vector<std::string> words{"train",
                                 "configs/tiny.yaml",
                                 fmt::format("training.steps={}", steps),
                                 "lr_scheduler.warmup_steps=0",
                                 "run.sample_tokens=0",
                                 "run.dir=" + (folder / "run").string()};
  std::vector<char*> arguments;
  arguments.reserve(words.size());
  for (std::string& word : words) arguments.push_back(word.data());
  return run_command_line(static_cast<int>(arguments.size()), arguments.data(), callbacks);
}

TEST(Loop, SaysWhenAHookOutdatesTheSummarysGraphs) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto add_hook = [](Trainer& trainer, int64_t /*step*/) {
    trainer.model().add_hooks({.pre_forward = [](nn::Call& /*call*/) {}});
  };
  const auto run = [&] { return train_with({.on_start = add_hook}); };
  EXPECT_EXIT(std::_Exit(run()), ::testing::ExitedWithCode(0),
              "one graph a step.*from step 1: graphs cut into layers, because a hook on the root");
}

TEST(Loop, ACallbackLearnsOfAResumeAndFindsTheRateThatItSet) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto on_start = [](Trainer& trainer, int64_t step) {
    if (step == 0) trainer.optimizer().set_lr(0.125);
    fmt::print(stderr, "at step {} with {}\n", step, trainer.optimizer().counters().lr);
  };
  const auto run_twice = [&] {
    const testing::Scratch folder;
    const int status = train_with({.on_start = on_start}, folder, 2);
    return status + train_with({.on_start = on_start}, folder, 3);
  };
  EXPECT_EXIT(std::_Exit(run_twice()), ::testing::ExitedWithCode(0), "at step 0 with 0.125.*at step 2 with 0.125");
}

}  // namespace
}  // namespace quern::trainers

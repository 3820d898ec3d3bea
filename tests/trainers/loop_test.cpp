#include <cstdlib>

#include <gtest/gtest.h>
#include <unistd.h>

#include <quern/trainers/command_line.h>
#include <quern/trainers/trainer.h>

#include "scratch.h"

namespace quern::trainers {
namespace {

/// In a process of its own, since it takes over the signals and the output.
int train_with(const Callbacks& callbacks) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const testing::Scratch folder;
  std::vector<std::string> words{"train",
                                 "configs/tiny.yaml",
                                 "training.steps=3",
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
  const auto add_hook = [](Trainer& trainer) { trainer.model().add_hooks({.pre_forward = [](nn::Call& /*call*/) {}}); };
  EXPECT_EXIT(std::_Exit(train_with({.on_start = add_hook})), ::testing::ExitedWithCode(0),
              "one graph a step.*from step 1: graphs cut into layers, because a hook on the root");
}

}  // namespace
}  // namespace quern::trainers

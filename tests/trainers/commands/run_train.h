// Runs the real `train`, as a user does.
#pragma once

#include <cstdio>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "scratch.h"

namespace quern::testing {

struct Finished {
  int status = 0;
  std::string output;  ///< stdout and stderr together
};
using Record = std::map<std::string, double>;

/// Closes what `popen` gave, and returns the status as a shell would.
int wait_for(std::FILE* pipe);

/// Each test has a folder with a text, "text.txt", and a config for a tiny run on it, "run.yaml".
class TrainTest : public ::testing::Test {
 protected:
  TrainTest();

  /// The shell's words that start `train`, on the device of this test program; through mpirun for several ranks.
  static std::string launcher(int ranks = 1, const std::string& name = "train");
  /// Runs a command in the test's folder.
  Finished shell(const std::string& command) const;
  /// `train`, and then these words.
  Finished command(const std::string& words, int ranks = 1) const { return shell(launcher(ranks) + " " + words); }
  /// `train run.yaml`, and then these words.
  Finished train(const std::string& words = "", int ranks = 1) const { return command("run.yaml " + words, ranks); }

  void write(const std::filesystem::path& name, const std::string& text) const;
  std::string read(const std::filesystem::path& name) const;
  /// A null becomes NaN.
  std::vector<Record> metrics(const std::filesystem::path& run = "runs/run") const;
  /// Each tensor in the run's export.
  std::map<std::string, std::vector<float>> exported(const std::filesystem::path& run = "runs/run") const;

  Scratch folder;
};

/// Ended with `status`, and printed `text` exactly once.
::testing::AssertionResult says_once(const Finished& finished, int status, const std::string& text);

}  // namespace quern::testing

#include <regex>

#include <gmock/gmock.h>

#include "running.h"

namespace quern::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

/// The limit ends the job if a test fails to.
const std::string endless = "lr_scheduler.type=constant training.steps=1000000 training.time_limit=2m ";

class Faults : public TrainTest {
 protected:
  /// Each rank first runs the shell's `preface`, and then says which process it is.
  static std::string job_of(int ranks, const std::string& words, const std::string& preface = "true") {
    const std::string all = launcher(ranks);
    return fmt::format(R"({}sh -c '{}; echo "process of $OMPI_COMM_WORLD_RANK: $$"; exec "$@"' - {} run.yaml {})",
                       all.substr(0, all.size() - launcher().size()), preface, launcher(), words);
  }
  /// A preface that gives one rank another word.
  static std::string only_for(int rank, const std::string& word) {
    return fmt::format(R"([ $OMPI_COMM_WORLD_RANK != {} ] || set -- "$@" {})", rank, word);
  }
  static int number_after(const std::string& words, const std::string& output) {
    std::smatch found;
    require(std::regex_search(output, found, std::regex(words + R"( (\d+))")), "no \"{}\" in:\n{}", words, output);
    return std::stoi(found[1]);
  }
  static void signal_rank(const Running& job, int rank, int signal) {
    kill(number_after(fmt::format("process of {}:", rank), job.output()), signal);
  }

  /// Resumes the run that was stopped for two more steps, and compares it with one that never was.
  void expect_clean_stop(const Finished& stopped, const std::string& cause, const std::string& words, int ranks) const {
    ASSERT_TRUE(says_once(stopped, 0, "stopped by " + cause));
    const int step = number_after("saved step", stopped.output);
    const std::string rest = fmt::format("{} training.steps={} checkpoint.export_hf=true ", words, step + 2);
    ASSERT_TRUE(says_once(train(rest, ranks), 0, fmt::format("resuming from step {}\n", step)));
    ASSERT_EQ(train(rest + "run.dir=unbroken", ranks).status, 0);
    EXPECT_EQ(without_speeds(metrics()), without_speeds(metrics("unbroken")));
    EXPECT_EQ(exported(), exported("unbroken"));
  }
};

TEST_F(Faults, Sigusr1ToTheLauncherSavesAndStops) {
  // Else mpirun may load an OpenCL driver whose LLVM takes the signal.
  Running job(folder, "env HWLOC_COMPONENTS=-opencl " + job_of(2, endless));
  ASSERT_TRUE(job.prints("step 3/"));
  job.signal(SIGUSR1);
  expect_clean_stop(job.finish(), "SIGUSR1", endless, 2);
}

TEST_F(Faults, SigtermToOneRankSavesAndStopsAll) {
  const std::string words = endless + "parallelism.pp=2 training.micro_batch_size=4";
  Running job(folder, job_of(2, words));
  ASSERT_TRUE(job.prints("step 3/"));
  signal_rank(job, 1, SIGTERM);
  expect_clean_stop(job.finish(), "SIGTERM", words, 2);
}

TEST_F(Faults, SigtermToTheLauncherLeavesACompleteSave) {
  // The launcher kills its ranks a second later, perhaps in the middle of a save.
  Running job(folder, job_of(2, endless + "checkpoint.interval=1 checkpoint.keep_last=1"));
  ASSERT_TRUE(job.prints("step 6/"));
  job.signal(SIGTERM);
  job.finish();
  const Finished resumed = train(endless + "training.time_limit=1ms", 2);
  ASSERT_TRUE(says_once(resumed, 0, "resuming from step"));
  EXPECT_THAT(resumed.output, ::testing::Not(HasSubstr("damaged")));
}

TEST_F(Faults, SigintSavesAndStops) {
  Running job(folder, launcher() + " run.yaml " + endless);
  ASSERT_TRUE(job.prints("step 3/"));
  job.signal(SIGINT);
  expect_clean_stop(job.finish(), "SIGINT", endless, 1);
}

TEST_F(Faults, ASignalDuringEvaluationLeavesThatToTheNextJob) {
  ASSERT_EQ(shell("for i in $(seq 1000); do cat text.txt; done > long.txt").status, 0);
  const std::string words = "data.validation_fraction=0 data.validation=long.txt training.cuda_graph=none ";
  Running job(folder, job_of(2, words));
  ASSERT_TRUE(job.prints("step 3/4"));
  usleep(500'000);
  for (const int rank : {0, 1}) signal_rank(job, rank, SIGTERM);
  ASSERT_TRUE(says_once(job.finish(), 0, "stopped by SIGTERM, and saved step 4"));
  EXPECT_EQ(metrics().size(), 3);

  EXPECT_TRUE(says_once(train(words + "eval.batches=2", 2), 0, "finished 4 steps"));
  ASSERT_EQ(train(words + "eval.batches=2 run.dir=unbroken", 2).status, 0);
  EXPECT_EQ(without_speeds(metrics()), without_speeds(metrics("unbroken")));
  EXPECT_TRUE(says_once(command("export runs/run out --step best"), 0, "exported step 4"));
}

TEST_F(Faults, TheTimeLimitOfOneRankSavesAndStopsAll) {
  const std::string command = job_of(3, endless, only_for(2, "training.time_limit=1ms"));
  expect_clean_stop(shell(command), "training.time_limit", endless, 3);
  EXPECT_TRUE(says_once(train("training.time_limit=90"), 2, "such as 90s or 3h50m"));
}

TEST_F(Faults, TheOneRankThatLacksItsDataIsNamed) {
  const Finished run = shell(job_of(3, "", only_for(2, "data.train=absent.txt")));
  EXPECT_TRUE(says_once(run, 2, "on rank 2: "));
  EXPECT_THAT(run.output, ContainsRegex("on rank 2: [^\n]*absent.txt does not exist"));
}

TEST_F(Faults, RanksSaveTogetherByTheClock) {
  const std::string words = "training.steps=30 checkpoint.keep_last=99 checkpoint.keep_best=false checkpoint.every=";
  ASSERT_EQ(train(words + "1ms", 3).status, 0);
  EXPECT_GT(std::stoi(shell("ls runs/run/checkpoints | wc -l").output), 1);
  ASSERT_EQ(train(words + "1h30m run.dir=seldom").status, 0);
  EXPECT_EQ(shell("ls -A seldom/checkpoints").output, "step-30\n");
}

TEST_F(Faults, TwoJobsCannotWriteOneFolder) {
  Running first(folder, launcher() + " run.yaml logging.interval=100 " + endless);
  ASSERT_TRUE(first.prints("output "));
  EXPECT_TRUE(says_once(train(endless), 2, "which another job is writing"));
  first.signal(SIGTERM);
  EXPECT_EQ(first.finish().status, 0);
}

TEST_F(Faults, ASaveThatCannotBeWrittenEndsTheRunAndLeavesTheOneBefore) {
  ASSERT_EQ(train(endless + "training.steps=4 checkpoint.keep_last=1").status, 0);
  const Finished run = shell(
      fmt::format("ulimit -f 200; {} run.yaml {} logging.interval=9999 checkpoint.keep_last=1 checkpoint.interval=6",
                  launcher(), endless));
  EXPECT_TRUE(says_once(run, 1, "step 6 could not be saved: cannot write runs/run/checkpoints/"));
  EXPECT_EQ(shell("ls -A runs/run/checkpoints").output, "step-4\n");
  EXPECT_TRUE(says_once(train(endless + "training.steps=6"), 0, "resuming from step 4"));
}

TEST_F(Faults, TheRankThatRunsOutOfMemorySaysWhereItWent) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer cannot start under a limit on memory";
#endif
  const std::string limit = "[ $OMPI_COMM_WORLD_RANK = 0 ] || ulimit -d 600000";
  const Finished in_a_step = shell(
      job_of(2, "run.device=cpu model.intermediate_size=40000 data.seq_len=256 training.global_batch_size=16", limit));
  EXPECT_TRUE(says_once(in_a_step, 1, "error: on rank 1: out of memory"));
  EXPECT_TRUE(says_once(in_a_step, 1, "weights 0.01 GiB, gradients 0.01 GiB, optimizer state 0.03 GiB, activations"));
  EXPECT_TRUE(says_once(in_a_step, 1, "training.micro_batch_size below 8, or set training.recompute: selective"));
  EXPECT_TRUE(says_once(in_a_step, 1, "or set optimizer.compact: true"));

  const Finished at_start =
      shell(job_of(2, "run.device=cpu model.intermediate_size=240000 parallelism.sharding=no_shard", limit));
  EXPECT_TRUE(says_once(at_start, 1, "error: on rank 1: out of memory"));
  EXPECT_TRUE(says_once(at_start, 1, "weights 0.17 GiB, gradients 0.17 GiB, optimizer state 0.34 GiB"));
  EXPECT_TRUE(says_once(at_start, 1, "set parallelism.sharding: optim_grads_params"));

  const Finished compact = shell(job_of(
      2, "run.device=cpu model.intermediate_size=480000 parallelism.sharding=no_shard optimizer.compact=true", limit));
  EXPECT_TRUE(says_once(compact, 1, "weights 0.34 GiB, gradients 0.34 GiB, optimizer state 0.34 GiB"));
  EXPECT_THAT(compact.output, ::testing::Not(HasSubstr("optimizer.compact")));
}

/// The signal, the rank that gets it, and the graph mode.
class LostRank : public Faults, public ::testing::WithParamInterface<std::tuple<int, int, std::string>> {};

TEST_P(LostRank, EndsTheJobAndTheOthersSayWhereTheyWere) {
  const auto [signal, lost, graph] = GetParam();
  const int timeout = default_device() == Device::cpu ? 5 : 30;
  Running job(folder, job_of(3, fmt::format("{} debug.timeout={}s training.cuda_graph={}", endless, timeout, graph)));
  ASSERT_TRUE(job.prints("step 5/")) << job.output();
  signal_rank(job, lost, signal);
  const auto [status, output] = job.finish();
  EXPECT_NE(status, 0);
  EXPECT_LE(number_after("has waited", output), timeout);
  for (const int rank : {(lost + 1) % 3, (lost + 2) % 3}) {
    EXPECT_THAT(output,
                ContainsRegex(fmt::format("rank {} has waited [^\n]*(all_gather|reduce_scatter|all_reduce) among 3 "
                                          "ranks, (in module model.layers.[01]|at the root)",
                                          rank)));
  }
  if (signal == SIGSTOP) {
    EXPECT_THAT(output, HasSubstr(fmt::format("the job hangs, and rank {} does not answer", lost)));
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, LostRank,
                         ::testing::Values(std::tuple(SIGSTOP, 1, "none"), std::tuple(SIGSTOP, 0, "step"),
                                           std::tuple(SIGKILL, 2, "none"), std::tuple(SIGKILL, 1, "step")));

}  // namespace
}  // namespace quern::testing

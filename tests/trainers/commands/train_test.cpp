#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "compare.h"
#include "run_train.h"

namespace quern::testing {
namespace {

using ::testing::HasSubstr;

const std::string sgd = "optimizer.type=sgd optimizer.lr=0.5 checkpoint.export_hf=true ";
const std::string mixture = "model.model_type=mixtral model.num_local_experts=4 model.num_hidden_layers=4 ";

class Train : public TrainTest {
 protected:
  /// Runs `words` on one rank, and compares each tensor's update and each step's figures with those in runs/run.
  void expect_one_rank_agrees(const std::string& words) const {
    ASSERT_EQ(train(words + " run.dir=one").status, 0);
    ASSERT_EQ(train(words + " run.dir=start optimizer.lr=0").status, 0);
    const auto actual = exported();
    const auto expected = exported("one");
    for (const auto& [name, start] : exported("start")) {
      const double rounding = 0x1p-23 * magnitude(start);
      EXPECT_TRUE(close(difference(actual.at(name), start), difference(expected.at(name), start), 1e-4, rounding))
          << name;
    }
    const Record last = metrics().back();
    for (const char* key : {"step", "tokens", "train/loss", "train/grad_norm", "val/loss"}) {
      EXPECT_NEAR(last.at(key) / metrics("one").back().at(key), 1, 1e-4) << key;
    }
  }
};

TEST_F(Train, LearnsAndWritesItsMetricsAndASample) {
  const Finished run = train("training.steps=205 logging.interval=50 eval.interval=120 run.sample_tokens=60");
  EXPECT_TRUE(says_once(run, 0, "finished 205 steps"));
  EXPECT_THAT(run.output.substr(run.output.find("sample:")), HasSubstr(" make "));
  std::vector<double> logged;
  std::vector<double> evaluated;
  for (const Record& record : metrics()) {
    logged.push_back(record.at("step"));
    if (record.contains("val/loss")) evaluated.push_back(record.at("step"));
    EXPECT_EQ(record.at("tokens"), record.at("step") * 12 * 16);
  }
  EXPECT_EQ(logged, (std::vector<double>{50, 100, 120, 150, 200, 205}));
  EXPECT_EQ(evaluated, (std::vector<double>{120, 205}));
  EXPECT_LT(metrics().back().at("val/loss"), 0.7);
}

TEST_F(Train, ItsResolvedConfigRunsAgainToTheSameBits) {
  ASSERT_EQ(train("checkpoint.export_hf=true optimizer.lr=3e-3").status, 0);
  ASSERT_EQ(command("runs/run/config.yaml run.dir=again training.cuda_graph=none training.recompute=full").status, 0);
  EXPECT_EQ(exported("again"), exported());
}

TEST_F(Train, Fp8ResumesToTheSameBitsAndExportsOnlyTheModel) {
  const std::string words =
      mixture + "training.precision=fp8 lr_scheduler.type=constant checkpoint.export_hf=true run.sample_tokens=5 ";
  ASSERT_TRUE(says_once(train(words + "training.steps=7 training.recompute=selective run.dir=unbroken"), 0, "FP8"));
  for (const char* steps : {"1", "4", "7"}) ASSERT_EQ(train(words + "training.steps=" + steps).status, 0);
  EXPECT_EQ(exported(), exported("unbroken"));
  EXPECT_FALSE(exported().contains("fp8.scales"));
  EXPECT_EQ(command("export runs/run again").status, 0);
}

TEST_F(Train, TheReferencePageIsWhatItPrints) {
  const std::string page = std::filesystem::absolute("docs/config.md");
  const Finished compared = shell(fmt::format("{} keys --markdown | diff - '{}'", launcher(), page));
  EXPECT_EQ(compared.status, 0) << "run: build/train keys --markdown > docs/config.md\n" << compared.output;
}

TEST_F(Train, AnExportEvaluatesToTheRunsLastLoss) {
  ASSERT_EQ(train("checkpoint.export_hf=true").status, 0);
  const Finished run = command("eval run.yaml run.dir=none model.from_pretrained=runs/run/hf data.tokenizer=bytes", 2);
  EXPECT_TRUE(says_once(run, 0, fmt::format("validation loss {:.6f}", metrics().back().at("val/loss")).substr(0, 20)));
}

TEST_F(Train, AnExportReplacesOnlyAnEarlierOneAndKeepsTheGenerationConfig) {
  ASSERT_EQ(train("checkpoint.export_hf=true run.dir=first").status, 0);
  const std::string generation_config = R"({"eos_token_id": [0, 10]})";
  write("first/hf/generation_config.json", "\uFEFF" + generation_config);
  ASSERT_EQ(train("model.from_pretrained=first/hf data.tokenizer=bytes").status, 0);
  EXPECT_TRUE(says_once(train("model.from_pretrained=./first/hf/ data.tokenizer=bytes data.train=./text.txt"), 0,
                        "already finished"));

  const std::string export_to = launcher() + " export runs/run ";
  const std::string weights = read("first/hf/model.safetensors");
  EXPECT_TRUE(says_once(shell(export_to + "first/hf"), 2, "that the run started from"));
  EXPECT_TRUE(
      says_once(shell("mkdir other && cp first/hf/* other && " + export_to + "other"), 2, "no export of train's"));
  EXPECT_EQ(read("first/hf/model.safetensors"), weights);
  EXPECT_EQ(read("other/model.safetensors"), weights);
  EXPECT_EQ(shell(export_to + "new && " + export_to + "new").status, 0);
  EXPECT_EQ(read("new/generation_config.json"), generation_config);
}

TEST_F(Train, LeavesTheUsersOwnConfigInTheRunFolderAlone) {
  ASSERT_EQ(shell("mkdir own && cp run.yaml own/config.yaml && " + launcher() + " own/config.yaml run.dir=own").status,
            0);
  EXPECT_EQ(read("own/config.yaml"), read("run.yaml"));
  EXPECT_THAT(read("own/config.resolved.yaml"), HasSubstr("global_batch_size: 12"));
}

TEST_F(Train, EvalSaysWhenItScoresRandomWeights) {
  EXPECT_TRUE(says_once(command("eval run.yaml run.dir=typo"), 0, "random weights, since typo holds no checkpoint"));
}

TEST_F(Train, DataThatShrinksUnderItIsNamedAsTheCause) {
  ASSERT_EQ(shell("seq 300000 > text.txt").status, 0);  // large enough to be mapped; a small one is copied
  const std::string shrink = " & until [ -s runs/run/metrics.jsonl ]; do sleep 0.01; done; : > text.txt; wait $!";
  EXPECT_TRUE(says_once(command("run.yaml training.steps=20000" + shrink), 1, "was shortened"));
}

TEST_F(Train, ThreeShardedRanksMatchOne) {
  ASSERT_TRUE(says_once(train(sgd + "training.micro_batch_size=3", 3), 0, "finished 4 steps"));
  expect_one_rank_agrees(sgd);
}

TEST_F(Train, StagesExpertsOverlapAndGraphsTogetherMatchOneRankAndLeaveNoProcess) {
  const std::string layout =
      "parallelism.pp=2 parallelism.virtual_stages=2 parallelism.ep=2 training.micro_batch_size=2";
  ASSERT_TRUE(says_once(train(sgd + mixture + layout + " training.cuda_graph=step", 4), 0, "finished 4 steps"));
  EXPECT_EQ(shell("cd / && readlink /proc/*/cwd | grep -cF \"$OLDPWD\"").output, "0\n");
  expect_one_rank_agrees(sgd + mixture);
  for (const char* key : {"train/aux_loss", "moe/max_load"})
    EXPECT_NEAR(metrics().back().at(key) / metrics("one").back().at(key), 1, 1e-4);
}

TEST_F(Train, ATraceShowsEveryStreamWithModulesAndMicrobatches) {
  ASSERT_EQ(train(mixture + "parallelism.ep=2 training.micro_batch_size=3 logging.trace_steps=[3]", 2).status, 0);
  const auto trace = nlohmann::json::parse(read("runs/run/trace-step3-rank1.json"));
  std::set<std::string> names;
  for (const auto& event : trace.at("traceEvents"))
    names.insert(event.at("ph") == "M" ? event.at("args").at("name") : event.at("name"));
  EXPECT_THAT(names, ::testing::IsSupersetOf({"compute", "gather", "reduce", "experts", "all_to_all",
                                              "forward 1: lm_head", "backward 0: model.layers.2.self_attn"}));
}

TEST_F(Train, SaysThatATracedStepIsOutOfReach) {
  EXPECT_TRUE(says_once(train("logging.trace_steps=5"), 0, "step 5 will not be traced"));
}

TEST_F(Train, AnExportOfChatsStopsAtTheEndOfATurn) {
  write("chats.jsonl", R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})");
  write("t.json", R"({"model": {"type": "BPE", "merges": [], "vocab": {"a": 0, "b": 1, "u": 2, "s": 3,
      "e": 4, "r": 5, "i": 6, "t": 7, "n": 8, "\n": 9}}, "added_tokens": [
      {"id": 10, "content": "<|im_start|>", "special": true}, {"id": 11, "content": "<|im_end|>", "special": true}]})");
  const Finished run = train(
      "data.train=chats.jsonl data.chat_format=chatml data.tokenizer=t.json data.seq_len=32 "
      "data.validation_fraction=0 model.eos_token_id=9 checkpoint.export_hf=true");
  ASSERT_EQ(run.status, 0) << run.output;
  EXPECT_EQ(nlohmann::json::parse(read("runs/run/hf/generation_config.json"))["eos_token_id"], nlohmann::json({9, 11}));
}

TEST_F(Train, RefusesABadConfigOnceAndBeforeAnyWork) {
  EXPECT_TRUE(says_once(train("optimizer.lrr=1", 2), 2, "optimizer.lr?"));
  EXPECT_TRUE(says_once(train("training.global_batch_size=7", 2), 2, "multiple of the number of ranks"));
  EXPECT_TRUE(says_once(train("parallelism.pp=3"), 2, "more stages than"));
  EXPECT_TRUE(says_once(train(mixture + "parallelism.ep=3"), 2, "4 experts"));
  EXPECT_TRUE(says_once(train("parallelism.ep=2"), 2, "no experts"));
  EXPECT_TRUE(says_once(train("model.freeze=nothing"), 2, "matches no parameter"));
  EXPECT_TRUE(says_once(train("data.train=absent.txt"), 2, "absent.txt does not exist"));
  EXPECT_TRUE(says_once(train("--frobnicate"), 2, "--frobnicate"));
  EXPECT_FALSE(exists(folder / "runs"));
}

TEST_F(Train, SaysWhichUpdatesItSkipsAndGivesUpAfterTen) {
  const Finished run = train(
      "training.steps=50 optimizer.type=sgd optimizer.lr=1e30 training.max_grad_norm=0 checkpoint.interval=11", 2);
  EXPECT_TRUE(says_once(run, 1, "error: the gradient was not finite in 10 steps in a row"));
  EXPECT_TRUE(says_once(run, 1, "step 4: the gradient is not finite"));
  EXPECT_EQ(shell("ls -A runs/run/checkpoints").output, "step-11\n");  // its save had only just begun
}

class TwoHosts : public Train {
 protected:
  void SetUp() override {
    if (shell("unshare --map-root-user --net --pid --mount-proc --fork true").status != 0)
      GTEST_SKIP() << "this system allows no namespaces";
  }
  Finished train_on_both(const std::string& words) const {
    return shell(fmt::format("'{}' {} run.yaml {}",
                             std::filesystem::absolute("tests/trainers/commands/two_hosts").string(), launcher(),
                             words));
  }
};

TEST_F(TwoHosts, MatchOneRankOverTcp) {
  const Finished run = train_on_both(sgd + mixture + "parallelism.ep=2 training.micro_batch_size=1");
  ASSERT_TRUE(says_once(run, 0, "finished 4 steps"));
  std::smatch bytes;
  ASSERT_TRUE(std::regex_search(run.output, bytes, std::regex(R"((\d+) bytes crossed)")));
  EXPECT_GT(std::stoll(bytes[1]), 1'000'000);
  expect_one_rank_agrees(sgd + mixture);
}

TEST_F(TwoHosts, MustShareTheRunFolder) {
  EXPECT_TRUE(says_once(train_on_both("run.dir=local/run"), 2, "must be shared by all hosts"));
}

}  // namespace
}  // namespace quern::testing

#include <random>
#include <set>
#include <thread>

#include <gmock/gmock.h>

#include "running.h"

namespace quern::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

const std::string exporting = "checkpoint.export_hf=true checkpoint.export_dtype=fp32 ";
const std::string dropout =
    exporting + "training.precision=bf16 model.attention_dropout=0.2 lr_scheduler.warmup_steps=3 ";

class Resume : public TrainTest {
 protected:
  std::set<int> saved_steps() const {
    std::set<int> steps;
    for (const fs::path& path : fs::directory_iterator(folder / "runs/run/checkpoints"))
      steps.insert(std::stoi(path.filename().string().substr(5)));
    return steps;
  }
  /// As if the job had been killed before its later saves.
  void go_back_to(int step) const {
    for (const int later : saved_steps()) {
      if (later > step) fs::remove_all(folder / fmt::format("runs/run/checkpoints/step-{}", later));
    }
  }
  std::string listing() const { return shell("find runs -type f -printf '%p %s %T@\\n' | sort").output; }
};

TEST_F(Resume, TwentyStepsEqualSevenSixAndSeven) {
  const std::string words = dropout +
                            "training.steps=20 eval.interval=6 checkpoint.keep_last=9 model.model_type=mixtral "
                            "model.num_local_experts=4 parallelism.ep=2 optimizer.compact=true ";
  ASSERT_EQ(train(words + "run.dir=unbroken", 2).status, 0);
  ASSERT_EQ(train(words + "checkpoint.interval=7", 2).status, 0);
  go_back_to(7);
  ASSERT_TRUE(says_once(train(words + "checkpoint.interval=13", 2), 0, "resuming from step 7"));
  go_back_to(13);
  fs::remove_all(folder / "runs/run/hf");
  ASSERT_TRUE(says_once(train(words, 2), 0, "resuming from step 13"));
  EXPECT_EQ(metrics().size(), 20);
  EXPECT_EQ(without_speeds(metrics()), without_speeds(metrics("unbroken")));
  EXPECT_EQ(exported(), exported("unbroken"));
}

TEST_F(Resume, SavesAndEvaluationsBetweenReplaysChangeNoBit) {
  const std::string words = dropout + "training.steps=8 training.cuda_graph=";
  ASSERT_EQ(train(words + "step eval.interval=2 checkpoint.interval=3", 2).status, 0);
  ASSERT_EQ(train(words + "none run.dir=eager", 2).status, 0);
  EXPECT_EQ(exported(), exported("eager"));
}

TEST_F(Resume, ARunKilledAtRandomMomentsEndsWithTheSameBits) {
  const int kills = default_device() == Device::cpu ? 100 : 10;
  const std::string words =
      dropout + fmt::format("training.steps={} eval.interval=7 checkpoint.keep_last=1 ", 4 * kills);
  std::minstd_rand random(1);
  for (int attempt = 0; attempt < kills; ++attempt) {
    Running job(folder, launcher() + " run.yaml checkpoint.interval=1 " + words);
    const auto lines = random() % 5;
    for (size_t line = 0; line < lines; ++line) job.prints("| loss");
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (lines > 0 ? 5'000 : 80'000)));
    job.signal(SIGKILL);
    const Finished killed = job.finish();
    ASSERT_THAT(killed.status, ::testing::AnyOf(0, 128 + SIGKILL)) << killed.output;
    ASSERT_THAT(killed.output, ::testing::Not(HasSubstr("damaged")));
  }
  ASSERT_THAT(train(words).output, ::testing::ContainsRegex("resuming from step|already finished"));
  ASSERT_EQ(train(words + "run.dir=unbroken checkpoint.keep_best=false").status, 0);
  EXPECT_EQ(without_speeds(metrics()), without_speeds(metrics("unbroken")));
  EXPECT_EQ(exported(), exported("unbroken"));
}

TEST_F(Resume, TakesTheSameSamplesInsideAnEpochAtItsEndAndOnOtherRanks) {
  // Three steps an epoch. With a rate of 0, a step's loss tells which samples it had.
  write("text.txt", read("text.txt").substr(0, 3 * 12 * 16 + 1));
  const std::string words = "data.validation_fraction=0 optimizer.lr=0 model.initializer_range=1 training.steps=";
  ASSERT_EQ(train(words + "8 run.dir=unbroken").status, 0);
  ASSERT_EQ(train(words + "2").status, 0);
  ASSERT_TRUE(says_once(train(words + "3 training.micro_batch_size=1", 3), 0, "resuming from step 2"));
  ASSERT_TRUE(says_once(train(words + "8 parallelism.pp=2", 2), 0, "resuming from step 3"));
  const std::vector<Record> expected = metrics("unbroken");
  ASSERT_EQ(metrics().size(), expected.size());
  for (size_t i = 0; const Record& record : metrics())
    EXPECT_NEAR(record.at("train/loss") / expected[i++].at("train/loss"), 1, 1e-5);
}

TEST_F(Resume, RefusesAnotherExperimentWithNothingTouched) {
  ASSERT_EQ(train().status, 0);
  const std::string before = listing();
  for (const std::string change : {"model.rms_norm_eps=0.1", "model.freeze=lm_head.weight", "data.seq_len=8",
                                   "run.seed=1", "training.global_batch_size=6", "training.precision=bf16",
                                   "optimizer.type=sgd", "lr_scheduler.warmup_steps=1"}) {
    const Finished run = train(change);
    EXPECT_TRUE(says_once(run, 2, change.substr(0, change.find('=')) + " was"));
    EXPECT_TRUE(says_once(run, 2, "a new run.dir, or run.allow_changes=true"));
  }
  const std::string text = read("text.txt");
  write("text.txt", "9" + text.substr(1));
  EXPECT_TRUE(says_once(train(), 2, "data.train file text.txt was"));
  write("text.txt", text + "more");
  EXPECT_TRUE(says_once(train("", 2), 2, fmt::format("is now {} bytes", text.size() + 4)));
  EXPECT_TRUE(says_once(train("run.allow_edited_data=true run.seed=1"), 2, "run.seed was"));
  EXPECT_EQ(listing(), before);
}

TEST_F(Resume, ComparesWhatTheKeysComeTo) {
  ASSERT_EQ(train().status, 0);
  EXPECT_TRUE(
      says_once(train("optimizer.lr=0.010 model.rms_norm_eps=1e-6 data.tokenizer=bytes"), 0, "already finished"));
  fs::rename(folder / "runs/run", folder / "moved");
  EXPECT_TRUE(says_once(command("moved/config.yaml run.dir=moved"), 0, "already finished"));
}

TEST_F(Resume, TakesOnAllowedChanges) {
  ASSERT_EQ(train().status, 0);
  const std::string words = "run.allow_changes=true lr_scheduler.type=constant optimizer.lr=0.25 optimizer.type=sgd ";
  EXPECT_TRUE(says_once(train(words + "optimizer.momentum=0.9 training.steps=5"), 0, "optimizer.lr was 0.01"));
  EXPECT_EQ(metrics().back().at("train/lr"), 0.25);
  EXPECT_LT(metrics().back().at("train/loss"), metrics().front().at("train/loss") - 0.5);
  EXPECT_TRUE(says_once(train(words + "model.num_hidden_layers=1"), 2, "does not fit the model"));
  EXPECT_TRUE(says_once(train(words + "training.epochs=1 training.global_batch_size=24"), 2, "give training.steps"));
}

TEST_F(Resume, AFinishedRunSaysSoAndPrintsItsResultAgain) {
  const std::string words = exporting + "run.sample_tokens=20 eval.interval=2";
  const std::string first = train(words).output;
  const std::string records = read("runs/run/metrics.jsonl");
  const auto weights = exported();
  fs::remove_all(folder / "runs/run/hf");
  const Finished again = train(words);
  EXPECT_TRUE(says_once(again, 0, "already finished"));
  EXPECT_THAT(again.output, ::testing::EndsWith(first.substr(first.find("finished 4 steps"))));
  EXPECT_EQ(read("runs/run/metrics.jsonl"), records);
  EXPECT_EQ(exported(), weights);
}

TEST_F(Resume, TheQuickStartWorksAgainAfterItsFilesWereEdited) {
  for (const char* name :
       {"README.md", "docs/a.md", "core/a.h", "core/kernels/a.h", "autograd/a.h", "nn/a.h", "dist/a.h"}) {
    fs::create_directories((folder / name).parent_path());
    write(name, read("text.txt"));
  }
  const std::string words =
      fmt::format("'{}' run.sample_tokens=5 lr_scheduler.warmup_steps=1 eval.batches=1 training.steps=",
                  fs::absolute("configs/tiny.yaml").string());
  ASSERT_TRUE(says_once(command(words + "2"), 0, "finished 2 steps"));
  write("README.md", "Something else.");
  write("docs/b.md", "A new page.");
  EXPECT_TRUE(says_once(command(words + "2"), 0, "finished 2 steps"));
  EXPECT_TRUE(says_once(command(words + "3"), 0, "finished 3 steps"));
}

TEST_F(Resume, StartsOverWithoutACheckpointButNotWhenAllAreDamaged) {
  ASSERT_EQ(train("checkpoint.interval=2").status, 0);
  const std::vector<Record> expected = without_speeds(metrics());
  fs::resize_file(folder / "runs/run/checkpoints/step-4/rank-0.safetensors", 1000);
  const Finished run = train("checkpoint.interval=2");
  EXPECT_TRUE(says_once(run, 0, "step-4/rank-0.safetensors"));
  EXPECT_TRUE(says_once(run, 0, "resuming from step 2"));
  EXPECT_EQ(without_speeds(metrics()), expected);

  ASSERT_EQ(shell("rm runs/run/checkpoints/*/rank-0.safetensors").status, 0);
  const std::string before = listing();
  EXPECT_TRUE(says_once(train("", 2), 2, "every checkpoint in runs/run/checkpoints is damaged"));
  EXPECT_EQ(listing(), before);

  fs::remove_all(folder / "runs/run/checkpoints");
  EXPECT_TRUE(says_once(train(), 0, "step 1/4"));
  EXPECT_EQ(without_speeds(metrics()), expected);
}

TEST_F(Resume, EvaluatesAndExportsTheNewestTheBestOrAGivenStep) {
  // The validation text is so unlike the training text that its loss soon rises.
  write("other.txt", std::string(300, 'Z'));
  const std::string words = exporting +
                            "data.validation_fraction=0 data.validation=other.txt eval.interval=2 training.steps=12 "
                            "checkpoint.interval=5 checkpoint.keep_last=2 ";
  ASSERT_EQ(train(words, 2).status, 0);
  EXPECT_EQ(saved_steps(), (std::set{2, 10, 12}));
  const auto loss_at = [&](int step) {
    return fmt::format("validation loss {:.6f}", metrics()[step - 1].at("val/loss"));
  };
  EXPECT_TRUE(says_once(command("eval run.yaml " + words, 2), 0, loss_at(12)));
  EXPECT_TRUE(says_once(command("eval run.yaml model.rms_norm_eps=0.1"), 2, "checkpoints of another model"));

  fs::remove(folder / "text.txt");
  ASSERT_TRUE(says_once(command("export runs/run last/hf"), 0, "exported step 12"));
  EXPECT_EQ(shell("test -f last/hf/tokenizer.json && diff -r last/hf runs/run/hf").status, 0);
  EXPECT_TRUE(says_once(command("export runs/run out --step 10", 2), 0, "exported step 10"));
  ASSERT_TRUE(says_once(command("export runs/run out --step best"), 0, "exported step 2"));
  EXPECT_TRUE(
      says_once(command("eval run.yaml data.train=other.txt model.from_pretrained=out " + words, 2), 0, loss_at(2)));

  EXPECT_TRUE(says_once(command("export runs/run out --step 5"), 2, "one of 2, 10, 12"));
  EXPECT_TRUE(says_once(command("export runs out"), 2, "holds no checkpoint"));
  EXPECT_TRUE(says_once(command("export runs/run runs/run/checkpoints/step-2"), 2, "a folder of its own"));
}

TEST_F(Resume, RoutersKeepTheirBiases) {
  const std::string words =
      exporting +
      "model.model_type=deepseek_v3 model.first_k_dense_replace=0 model.n_routed_experts=4 "
      "model.num_experts_per_tok=2 model.n_group=1 model.topk_group=1 model.moe_intermediate_size=8 "
      "model.q_lora_rank=8 model.kv_lora_rank=8 model.qk_rope_head_dim=8 model.qk_nope_head_dim=8 "
      "model.v_head_dim=16 checkpoint.interval=2 ";
  ASSERT_TRUE(says_once(train(words), 0, "finished"));
  const auto expected = exported();
  EXPECT_NE(expected.at("model.layers.0.mlp.gate.e_score_correction_bias"), std::vector<float>(4));
  go_back_to(2);
  ASSERT_TRUE(says_once(train(words), 0, "resuming from step 2"));
  ASSERT_EQ(command("export runs/run out/hf").status, 0);
  EXPECT_EQ(exported("out"), expected);
}

TEST_F(Resume, OpensACheckpointOfFormatOne) {
  fs::copy("tests/fixtures/checkpoint_v1", folder.path(),
           fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  const std::vector<Record> expected = metrics("old");
  ASSERT_TRUE(says_once(command("old.yaml"), 0, "resuming from step 2"));
  ASSERT_EQ(metrics("old").size(), 4);
  for (const char* key : {"train/loss", "train/grad_norm", "val/loss"})
    EXPECT_NEAR(metrics("old").back().at(key) / expected.back().at(key), 1, 1e-4) << key;
  EXPECT_TRUE(says_once(command("export old out --step 2"), 0, "exported step 2"));
}

}  // namespace
}  // namespace quern::testing

#include <regex>

#include <quern/trainers/config/keys.h>

#include "../scratch_folder.h"

namespace quern::trainers {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ConfigTest = InScratchFolder;

TEST_F(ConfigTest, AbsentKeysTakeTheirDefaults) {
  const Config config = load();
  EXPECT_EQ(config.run.dir, "runs/run");
  EXPECT_EQ(config.run.seed, 1337);
  EXPECT_EQ(config.run.device, std::nullopt);
  EXPECT_TRUE(config.data.shuffle);
  EXPECT_EQ(config.training.micro_batch_size, std::nullopt);
  EXPECT_EQ(config.training.max_grad_norm, 1);
  EXPECT_THAT(config.optimizer.betas, ElementsAre(0.9, 0.95));
  EXPECT_EQ(config.optimizer.eps, 1e-8);
  EXPECT_EQ(config.lr_scheduler.type, Schedule::Type::cosine);
  EXPECT_EQ(config.parallelism.sharding, dist::Strategy::optim_grads_params);
  EXPECT_EQ(config.eval.batches, std::nullopt);
}

TEST_F(ConfigTest, SpellingsOfANumberAreTheSame) {
  for (const std::string lr : {"1e-4", "1.0e-4", "0.0001", "1E-04", "+.0001", "'1e-4'"}) {
    EXPECT_EQ(load({"optimizer.lr=" + lr}).optimizer.lr, 1e-4) << lr;
  }
  for (const std::string tokens : {"1e9", "1.0e+9", "1_000_000_000", "1000000000"}) {
    EXPECT_EQ(load({"training.tokens=" + tokens}).training.tokens, 1'000'000'000) << tokens;
  }
  EXPECT_EQ(load({"run.seed=9007199254740993"}).run.seed, 9007199254740993);
  EXPECT_EQ(load({"run.dir=007"}).run.dir, "007");
}

TEST_F(ConfigTest, ATimeNeedsItsUnits) {
  for (const std::string time : {"3h50m", "3h 50m", "230m", "2.5h80m", "13799s1000ms"}) {
    EXPECT_EQ(load({"training.time_limit=" + time}).training.time_limit, Seconds(13800)) << time;
  }
  for (const std::string time : {"90", "0s", "-1h", "1h-5m", "h", "3:50", "5min", "nans", "1e99d", "[1s]"}) {
    EXPECT_THAT(loading({"debug.timeout=" + time}), refused_with("debug.timeout is " + time, "3h50m"));
  }
}

TEST_F(ConfigTest, BadValuesAreRefusedWithWhatWouldBeRight) {
  for (const std::string lr : {"1e-4x", ".nan", "nan", ".inf", "-1e-4", "1e39", "0,001", "true", "[1]"}) {
    EXPECT_THAT(loading({"optimizer.lr=" + lr}), refused_with("override", "optimizer.lr is " + lr, "at least 0"));
  }
  for (const std::string steps : {"0", "-1", "2.5", "2.000", "1,000", "10k", "1e30", "99999999999999999999"}) {
    EXPECT_THAT(loading({"training.steps=" + steps}), refused_with("training.steps is " + steps, "whole number"));
  }
  EXPECT_THAT(loading({}, base_yaml + "run:\n  device: gpu\n"),
              refused_with("run.yaml:12: run.device is gpu, but must be auto, cpu or cuda"));
  EXPECT_THAT(loading({"optimizer.betas=[0.9]"}), refused_with("a list of 2"));
  EXPECT_THAT(loading({"optimizer.betas=[0.9, 1]"}), refused_with("below 1"));
  EXPECT_THAT(loading({"optimizer.eps=1e-60"}), refused_with("above 0"));
  for (const std::string entry : {"{path: a, weight: 0}", "{path: a, wieght: 1}", "{weight: 1}", "[a]"}) {
    EXPECT_THAT(loading({"data.train=[" + entry + "]"}), refused_with("{path, weight} with a weight above 0")) << entry;
  }
  EXPECT_THAT(loading({"data.shuffle=1"}), refused_with("true or false"));
  EXPECT_THAT(loading({"training.max_grad_norm=null"}), refused_with("max_grad_norm is empty"));
  EXPECT_THAT(loading({"optimizer=adamw"}), refused_with("optimizer is adamw", "key: value"));
  EXPECT_THAT(loading({"optimizer.lr"}), refused_with("section.key=value"));
}

TEST_F(ConfigTest, WhatOnlyAShellOrDoubleQuotesWouldExpandIsRefused) {
  EXPECT_THAT(loading({"run.dir=$SCRATCH/x"}), refused_with("$SCRATCH/x is not expanded"));
  EXPECT_THAT(loading({R"(data.separator=\n\n)"}), refused_with("double quotes"));
  EXPECT_EQ(load({R"(data.separator="\n\n")"}).data.separator, "\n\n");
}

TEST_F(ConfigTest, MissingKeysAreNamed) {
  EXPECT_THAT(loading({}, base_yaml.substr(0, base_yaml.find("  lr"))),
              refused_with("run.yaml: optimizer.lr is missing"));
  EXPECT_THAT(loading({}, "# nothing\n"), refused_with("data.train is missing"));
}

TEST_F(ConfigTest, UnknownKeysGetTheNearestName) {
  EXPECT_THAT(loading({}, base_yaml + "  wieght_decay: 0\n"),
              refused_with("run.yaml:11: optimizer.wieght_decay", "mean optimizer.weight_decay?"));
  EXPECT_THAT(loading({}, base_yaml + "seed: 1\n"), refused_with("run.yaml:11: seed", "mean run.seed?"));
  EXPECT_THAT(loading({}, base_yaml + "loging:\n  interval: 1\n"), refused_with("run.yaml:11", "mean logging?"));
  EXPECT_THAT(loading({}, base_yaml + "  eval:\n    interval: 1\n"), refused_with("optimizer.eval", "mean eval?"));
  EXPECT_THAT(loading({"training.lr=1"}), refused_with("override `training.lr=1`", "mean optimizer.lr?"));
  EXPECT_THAT(loading({"model.seq_len=8"}), refused_with("mean data.seq_len?"));
  EXPECT_THAT(loading({"vocab_size=8"}), refused_with("mean model.vocab_size?"));
  EXPECT_THAT(loading({"training.max_steps=8"}), refused_with("mean training.steps?"));
  EXPECT_THAT(loading({"optimizer.learning_rate=1"}), refused_with("keys of optimizer are type, lr, betas"));
}

TEST_F(ConfigTest, DuplicateKeysAreRefused) {
  EXPECT_THAT(loading({}, base_yaml + "  lr: 1\n"), refused_with("run.yaml:11: optimizer.lr", "first at run.yaml:10"));
  EXPECT_THAT(loading({}, base_yaml + "data: {shuffle: false}\n"), refused_with("run.yaml:11: data is given twice"));
  EXPECT_THAT(loading({}, base_yaml + "data.seq_len: 8\n"), refused_with("data.seq_len", "first at run.yaml:5"));
}

TEST_F(ConfigTest, LaterSourcesWin) {
  const auto more = write("more.yaml", "run: {seed: 1, device: cpu}\ntraining: {epochs: 2, micro_batch_size: 4}\n");
  const Config config = load_config({write("a.yaml", base_yaml), more}, {"run.seed=2", "run={seed: 3}"});
  EXPECT_EQ(config.run.seed, 3);
  EXPECT_EQ(config.run.device, Device::cpu);
  EXPECT_EQ(config.run.dir, "runs/a-more");
  EXPECT_EQ(config.training.epochs, 2);
  EXPECT_EQ(config.training.steps, std::nullopt);
  EXPECT_EQ(config.training.global_batch_size, 6);
  EXPECT_EQ(load_config({"a.yaml", more}, {"training.micro_batch_size=null"}).training.micro_batch_size, std::nullopt);
}

TEST_F(ConfigTest, FilesAsEditorsSaveThemReadTheSame) {
  const std::string clean = to_yaml(load());
  for (const std::string& yaml : {"\xef\xbb\xbf" + base_yaml, std::regex_replace(base_yaml, std::regex("\n"), "\r\n"),
                                  std::regex_replace(base_yaml, std::regex("\n"), "  \n\n"),
                                  base_yaml.substr(0, base_yaml.size() - 1), "---\n" + base_yaml + "eval:\n...\n"}) {
    EXPECT_EQ(to_yaml(load({}, yaml)), clean) << yaml;
  }
}

TEST_F(ConfigTest, BrokenYamlIsRefusedWithItsLine) {
  EXPECT_THAT(loading({}, base_yaml + "   eps: 1\n"), refused_with("run.yaml:11: bad YAML"));
  EXPECT_THAT(loading({}, base_yaml + "run:\n  dir: \"out\n  seed: 1\n"), refused_with("never closed"));
  EXPECT_THAT(loading({}, base_yaml + "---\nrun: {seed: 1}\n"), refused_with("run.yaml:11", "end of the document"));
  EXPECT_THAT(loading({}, base_yaml + "run:\n\tseed: 1\n"), refused_with("line 12 has a tab"));
  EXPECT_THAT(loading({}, "# more\rrun: {seed: 1}\r"), refused_with("CR alone"));
  EXPECT_THAT(loading({"data.train=*.txt"}), refused_with("in quotes"));
  EXPECT_THAT(loading({"run.dir=!ENV OUT"}), refused_with("!ENV"));
  EXPECT_THAT([] { load_config({"absent.yaml"}); }, refused_with("absent.yaml", "No such file"));
  EXPECT_THAT([] { load_config({"."}); }, refused_with("Is a directory"));
}

TEST_F(ConfigTest, AliasesWorkButBombsAndHugeFilesAreRefused) {
  EXPECT_EQ(load({}, base_yaml + "eval: {interval: &n 7}\nlogging: {interval: *n}\n").logging.interval, 7);
  std::string bomb = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 60; ++i) bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  EXPECT_THAT(loading({}, bomb), refused_with("expands"));
  EXPECT_THAT(loading({}, "run: &a [*a]"), refused_with("its own anchor"));
  EXPECT_THAT(loading({}, std::string(5000, '[')), refused_with("nested"));
  EXPECT_THAT(loading({}, base_yaml + std::string(1 << 20, '\n')), refused_with("too large"));
}

TEST_F(ConfigTest, RefusedCombinationsNameTheirKeys) {
  const std::vector<std::vector<std::string>> clashes{
      {"data.validation=b.txt", "data.validation_fraction=0.1"},
      {"model.from_pretrained=folder", "model.config=config.json"},
      {"optimizer.type=sgd", "optimizer.betas=[0.9, 0.99]"},
      {"optimizer.type=adamw", "optimizer.momentum=0.9"},
      {"lr_scheduler.type=wsd", "lr_scheduler.decay_steps=null"},
      {"lr_scheduler.type=linear", "lr_scheduler.decay_steps=2"},
      {"lr_scheduler.warmup_steps=4", "training.steps=3"},
      {"lr_scheduler.warmup_steps=4", "lr_scheduler.decay_steps=7", "lr_scheduler.type=wsd"},
      {"lr_scheduler.min_lr=0.2", "optimizer.lr=0.1"},
      {"training.steps=null", "training.epochs=null"},
      {"run.sample_tokens=5", "data.tokenizer=null", "data.train=a.bin"},
      {"data.train=a.bin", "data.validation=b.txt"},
      {"data.train=[]", "data.train=[]"},
      {"data.train=a.txt", "data.train=[a.txt, {path: b.txt, weight: 2}]"},
      {"data.prompt_field=a", "data.response_field=a"},
  };
  const auto key = [](const std::string& text) { return text.substr(0, text.find('=')) + " is "; };
  for (const auto& clash : clashes) EXPECT_THAT(loading(clash), refused_with(key(clash[0]), key(clash[1])));
  EXPECT_THAT(loading({"training={steps: 1, epochs: 1}"}), refused_with("exactly one"));
}

TEST_F(ConfigTest, CombinationsAreCheckedAgainstTheJob) {
  const Config config = load({"parallelism.dp_replicate=2", "training.epochs=1", "lr_scheduler.warmup_steps=5",
                              "training.micro_batch_size=2"});
  const auto checking = [&](const Job& job) { return [&config, job] { check_combinations(config, job); }; };
  EXPECT_NO_THROW(checking({2, 5})());
  EXPECT_THAT(checking({4, 5}), refused_with("training.global_batch_size is 6 (run.yaml:8)", "which is 4"));
  EXPECT_THAT(checking({3, 5}), refused_with("parallelism.dp_replicate is 2", "which is 3"));
  EXPECT_THAT(checking({2, 4}), refused_with("lr_scheduler.warmup_steps is 5", "training.epochs is 1", "4 steps"));
}

TEST_F(ConfigTest, TheResolvedConfigLoadsToTheSame) {
  const Config config =
      load({R"(run.dir="a: \"b\" #\\ é\n")", "run.device=cuda", "optimizer.type=sgd", "eval.batches=3",
            "optimizer.lr=0.12345678901234567", "training.epochs=0.1", "model.freeze=['*.bias', 'null']",
            "logging.trace_steps=4", "model.rope_scaling={rope_type: linear, factor: 2.5}", "model.rms_norm_eps=1e-5",
            "model.pad_token_id=null", "data.train={path: 'a, b.txt', weight: 0.25}", "data.separator=''",
            "data.document_mask=false"});
  const Config again = load_config({write("config.yaml", to_yaml(config))});
  EXPECT_EQ(to_yaml(again), to_yaml(config));
  EXPECT_EQ(again.run.dir, "a: \"b\" #\\ é\n");
  EXPECT_EQ(again.run.device, Device::cuda);
  EXPECT_EQ(again.optimizer.lr, 0.12345678901234567);
  EXPECT_EQ(again.eval.batches, 3);
  EXPECT_EQ(again.data.train.at(0).path, "a, b.txt");
  EXPECT_EQ(again.data.train.at(0).weight, 0.25);
  EXPECT_EQ(again.data.separator, "");
  EXPECT_EQ(again.data.document_mask, false);
  EXPECT_THAT(again.model.freeze, ElementsAre("*.bias", "null"));
  EXPECT_THAT(again.logging.trace_steps, ElementsAre(4));
  EXPECT_EQ(again.model.decoder.json, config.model.decoder.json);
}

TEST_F(ConfigTest, HelpAndReferenceListEveryKey) {
  Config config;
  for (const Key& key : keys_of(config)) {
    EXPECT_THAT(config_help(), HasSubstr(key.path + " "));
    EXPECT_THAT(config_reference(), HasSubstr("| `" + key.path + "` |"));
  }
  EXPECT_THAT(config_reference(), HasSubstr("| `run.device` | `auto` | auto, cpu or cuda |"));
}

}  // namespace
}  // namespace quern::trainers

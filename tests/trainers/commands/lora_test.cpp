#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>

#include "run_train.h"

namespace quern::testing {
namespace {

using ::testing::HasSubstr;

const std::string from_base = "model.from_pretrained=base/hf data.tokenizer=bytes ";
const std::string lora = from_base + "'model.lora={r: 4, alpha: 6, dropout: 0.1, target_modules: all-linear}' ";

class FineTuning : public TrainTest {
 protected:
  void make_base(const std::string& words = "") const {
    const Finished run = train("run.dir=base checkpoint.export_hf=true " + words);
    ASSERT_EQ(run.status, 0) << run.output;
  }
  Finished export_run(const std::string& words) const { return command("export " + words); }
  std::string exported_dtype(const std::string& run) const {
    return safetensors::Reader(folder / run / "hf/model.safetensors").at("lm_head.weight").dtype;
  }
};

TEST_F(FineTuning, AMergedExportGivesTheLossOfAShardedLoraRun) {
  make_base();
  ASSERT_EQ(train(lora + "checkpoint.export_hf=true", 2).status, 0);
  const double loss = metrics().back().at("val/loss");
  EXPECT_LT(loss, metrics("base").back().at("val/loss") - 0.01);
  ASSERT_EQ(train("model.from_pretrained=runs/run/hf data.tokenizer=bytes run.dir=merged optimizer.lr=0").status, 0);
  EXPECT_NEAR(metrics("merged").back().at("val/loss") / loss, 1, 1e-5);
  EXPECT_EQ(exported().at("lm_head.weight"), exported("base").at("lm_head.weight"));
}

TEST_F(FineTuning, ALoraRunResumesAndItsCheckpointExportsBothWays) {
  make_base();
  const std::string words = lora + "lr_scheduler.type=constant ";
  ASSERT_EQ(train(words + "run.dir=whole checkpoint.export_hf=true checkpoint.export_adapter=true").status, 0);
  ASSERT_EQ(train(words + "training.steps=2").status, 0);
  EXPECT_TRUE(says_once(train(words + "model.lora.r=2"), 2, "model.lora was {r: 4, alpha: 6"));
  EXPECT_TRUE(says_once(command("eval run.yaml " + words + "model.from_pretrained=$PWD/base/hf"), 0, "step-2"));
  ASSERT_EQ(command("runs/run/config.yaml training.steps=4").status, 0);

  ASSERT_EQ(export_run("runs/run out/hf").status, 0);
  EXPECT_EQ(exported("out"), exported("whole"));
  ASSERT_EQ(export_run("runs/run out/adapter --adapter").status, 0);
  for (const std::string file : {"adapter/adapter_model.safetensors", "adapter/adapter_config.json"})
    EXPECT_EQ(read("out/" + file), read("whole/" + file));
  const std::string base = nlohmann::json::parse(read("out/adapter/adapter_config.json"))["base_model_name_or_path"];
  EXPECT_EQ(base, canonical(folder / "base/hf"));
  EXPECT_TRUE(says_once(export_run("base out/none --adapter"), 2, "model.lora"));
}

TEST_F(FineTuning, AnOverrideSetsOneFieldOfLoraOrTurnsItOff) {
  ASSERT_EQ(train("'model.lora={r: 4, dropout: 0.5}' model.lora.r=2 model.lora.target_modules=o_proj").status, 0);
  EXPECT_THAT(read("runs/run/config.yaml"),
              HasSubstr(R"(lora: {r: 2, alpha: 2, dropout: 0.5, target_modules: ["o_proj"]})"));
  ASSERT_EQ(train("run.dir=off model.lora.r=2 model.lora=null").status, 0);
  EXPECT_THAT(read("off/config.yaml"), ::testing::Not(HasSubstr("lora")));
}

TEST_F(FineTuning, BadKeysAreRefusedAtStart) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"model.lora.r=0", "model.lora.r is 0, but must be"},
      {"model.lora.lora_alpha=8", "Did you mean model.lora.alpha?"},
      {"model.lora=true", "must be {r, alpha, dropout, target_modules}"},
      {"model.lora.target_modules=c_attn", "model.lora: \"c_attn\" matches no projection"},
      {"model.lora.r=2 checkpoint.export_adapter=true", "model.from_pretrained is unset"},
      {"model.model_type=mixtral model.balancing=bias checkpoint.export_hf=true", "model.balancing is bias"},
  };
  for (const auto& [words, message] : cases) EXPECT_TRUE(says_once(train(words), 2, message));
  EXPECT_FALSE(exists(folder / "runs"));
}

TEST_F(FineTuning, WhatLoadingPassesOverIsSaidOnce) {
  make_base("model.model_type=mixtral");
  EXPECT_TRUE(says_once(train(from_base + "model.model_type=mixtral model.balancing=bias", 2), 0, "no router biases"));
}

TEST_F(FineTuning, AnExportIsRoundedOnlyIfBothTheMathsAndThePretrainedWeightsWereBf16) {
  const std::string words = "data.tokenizer=bytes checkpoint.export_hf=true training.steps=1 ";
  make_base("training.precision=bf16");
  EXPECT_EQ(exported_dtype("base"), "BF16");
  ASSERT_EQ(train(words + "run.dir=wide model.from_pretrained=base/hf").status, 0);
  EXPECT_EQ(exported_dtype("wide"), "F32");
  ASSERT_EQ(train(words + "run.dir=kept model.from_pretrained=wide/hf training.precision=bf16").status, 0);
  EXPECT_EQ(exported_dtype("kept"), "F32");
  ASSERT_EQ(train(words + "run.dir=narrow model.from_pretrained=base/hf training.precision=bf16").status, 0);
  EXPECT_EQ(exported_dtype("narrow"), "BF16");
}

}  // namespace
}  // namespace quern::testing

#include <algorithm>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <quern/autograd/random.h>
#include <quern/core/io/safetensors.h>
#include <quern/core/trace.h>
#include <quern/nn/hf/weights.h>
#include <quern/nn/lora.h>
#include <quern/nn/optimizer.h>

#include "fixtures.h"
#include "numerics.h"
#include "scratch.h"

namespace quern::nn {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using testing::batch_of;
using testing::close;
using testing::config_in;
using ::testing::ElementsAre;
using testing::fails_with;
using testing::fixed_values;
using testing::fixture;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using Names = std::vector<std::string>;

json read_json(const std::filesystem::path& path) { return json::parse(MappedFile(path).text()); }

Batch first_batch(std::string_view family) {
  return batch_of(read_json(fixture(family) / "training.json")["batches"][0]);
}

/// A fixture's model with the adapters that PEFT started from.
class MatchesPeft : public ::testing::TestWithParam<const char*> {
 protected:
  MatchesPeft() {
    const json& targets = record["target_modules"];
    apply_lora(model,
               {.r = record["r"],
                .alpha = record["lora_alpha"].get<double>(),
                .target_modules = targets.is_array() ? targets.get<Names>() : Names{targets.get<std::string>()}});
    initialize(model);
    hf::load_weights(model, base);
    std::ranges::copy_if(model.parameters(), std::back_inserter(trained), &Parameter::trainable);
    for (const Parameter& parameter : trained) parameter.assign(stored(start, parameter));
  }

  static Tensor stored(const safetensors::Reader& file, const Parameter& parameter) {
    return Tensor::from(file.at("base_model.model." + parameter.name()).values(), parameter.shape());
  }

  const std::filesystem::path base = fixture(GetParam());
  const json record = read_json(base / "lora/training.json");
  const safetensors::Reader start{base / "lora/start.safetensors"};
  Decoder model{config_in(base)};
  Parameters trained;
  testing::Scratch folder;
};

TEST_P(MatchesPeft, AfterThreeSgdSteps) {
  Sgd optimizer(
      model.parameters(),
      {.lr = record["lr"], .momentum = record["momentum"], .weight_decay = record["weight_decay"], .max_grad_norm = 0});
  const json batches = read_json(base / "training.json")["batches"];
  for (size_t step = 0; step < batches.size(); ++step) {
    const Batch batch = batch_of(batches[step]);
    const auto scored = std::ranges::count_if(batch.targets.ints(), [](int32_t id) { return id >= 0; });
    const Tensor loss = model(batch) / static_cast<double>(scored);
    backward(loss);
    optimizer.step();
    EXPECT_NEAR(loss.item() / record["losses"][step].get<double>(), 1, 1e-5) << "step " << step;
  }
  const safetensors::Reader end(base / "lora/sgd.safetensors");
  ASSERT_EQ(trained.size(), end.tensors().size());
  for (const Parameter& parameter : trained) {
    const Tensor before = stored(start, parameter);
    EXPECT_TRUE(close(parameter.full() - before, stored(end, parameter) - before, 1e-4)) << parameter.name();
  }
}

TEST_P(MatchesPeft, AMergedExportIsAnOrdinaryModelWithTheSameLogits) {
  hf::export_model(model, folder.path());
  Decoder merged(config_in(folder.path()));
  initialize(merged);
  hf::load_weights(merged, folder.path());
  const Batch batch{.inputs = first_batch(GetParam()).inputs};
  EXPECT_TRUE(close(merged(batch), model(batch), 1e-5));
  hf::load_weights(merged, base);
  EXPECT_FALSE(close(merged(batch), model(batch), 1e-2));
}

TEST_P(MatchesPeft, AnExportedAdapterHasPeftsTensorsAndKeys) {
  hf::export_adapter(model, folder.path(), "the/base");
  const safetensors::Reader ours(folder / "adapter_model.safetensors");
  EXPECT_EQ(ours.tensors().size(), start.tensors().size());
  for (const auto& [name, tensor] : start.tensors()) {
    EXPECT_EQ(ours.at(name).shape, tensor.shape) << name;
    EXPECT_EQ(ours.at(name).values(), tensor.values()) << name;
  }
  const json config = read_json(folder / "adapter_config.json");
  for (const char* key : {"r", "lora_alpha", "fan_in_fan_out"}) EXPECT_EQ(config[key], record[key]) << key;
  EXPECT_EQ(config["base_model_name_or_path"], "the/base");

  Decoder again(config_in(base));
  apply_lora(again, {.target_modules = config["target_modules"].get<Names>()});
  EXPECT_EQ(again.parameters().size(), model.parameters().size());
  EXPECT_TRUE(fails_with("holds an adapter", [&] { hf::export_model(model, folder.path()); }));
  hf::export_model(model, folder / "merged");
  EXPECT_TRUE(fails_with("holds a model", [&] { hf::export_adapter(model, folder / "merged", "the/base"); }));
}

INSTANTIATE_TEST_SUITE_P(Family, MatchesPeft, ::testing::Values("llama", "qwen2", "gpt2"),
                         [](const auto& test) { return test.param; });

Names targets_chosen(std::string_view family, const Names& targets) {
  Decoder model(config_in(fixture(family)));
  apply_lora(model, {.target_modules = targets});
  return adapted_targets(model);
}

TEST(Lora, EachFamilyHasDefaultTargets) {
  for (const char* family : {"llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"})
    EXPECT_THAT(targets_chosen(family, {}), ElementsAre("q_proj", "v_proj"));
  EXPECT_THAT(targets_chosen("gpt2", {}), ElementsAre("c_attn"));
  EXPECT_THAT(targets_chosen("deepseek_v3", {}), ElementsAre("kv_b_proj", "q_b_proj"));
  EXPECT_THAT(targets_chosen("deepseek_v3_plain", {}), ElementsAre("kv_b_proj", "q_proj"));
}

TEST(Lora, AllLinearLeavesOutTheHeadTheRoutersAndTheRoutedExperts) {
  EXPECT_THAT(targets_chosen("mixtral", {"all-linear"}), ElementsAre("k_proj", "o_proj", "q_proj", "v_proj"));
  EXPECT_THAT(targets_chosen("deepseek_v3", {"all-linear"}),
              ::testing::IsSupersetOf({"mlp.up_proj", "shared_experts.up_proj"}));
}

TEST(Lora, AnUnfitTargetIsRefusedWithThoseThatFit) {
  const auto refused = [](const char* family, const char* target, const char* fault, const char* offer) {
    EXPECT_THAT([&] { targets_chosen(family, {"all-linear", target}); },
                ThrowsMessage<InputError>(AllOf(HasSubstr(fault), HasSubstr(offer))));
  };
  refused("gpt2", "q_proj", "\"q_proj\" matches no projection", "c_attn, c_fc, c_proj or all-linear");
  refused("llama", "proj", "\"proj\" matches no projection", "down_proj, gate_proj, k_proj");
  refused("qwen2", "lm_head", "matches lm_head, which LoRA cannot adapt", "q_proj");
  refused("qwen3_moe", "up_proj", "matches model.layers.1.mlp.experts.0.up_proj, which", "mlp.up_proj");
}

TEST(Lora, WhatAnAdaptersFolderCannotHoldIsNotExported) {
  const testing::Scratch folder;
  Decoder model(config_in(fixture("llama")));
  const auto exporting = [&] { hf::export_adapter(model, folder.path(), "the/base"); };
  apply_lora(*model.blocks()[0], {.target_modules = {"q_proj"}});
  EXPECT_TRUE(fails_with("embed_tokens.weight is trained too", exporting));
  apply_lora(*model.blocks()[1], {.r = 2, .target_modules = {"q_proj"}});
  EXPECT_TRUE(fails_with("differ in r or alpha", exporting));
}

TEST(Lora, BadOptionsAndASecondOrLateCallAreRefused) {
  Decoder model(config_in(fixture("llama")));
  EXPECT_TRUE(fails_with("r must be", [&] { apply_lora(model, {.r = 0}); }));
  EXPECT_TRUE(fails_with("alpha must be", [&] { apply_lora(model, {.alpha = 0}); }));
  EXPECT_TRUE(fails_with("dropout 1", [&] { apply_lora(model, {.dropout = 1}); }));
  apply_lora(model);
  EXPECT_TRUE(fails_with("already has adapters", [&] { apply_lora(model); }));

  Decoder late(config_in(fixture("llama")));
  initialize(late);
  EXPECT_TRUE(fails_with("LoRA: the model already has memory", [&] { apply_lora(late); }));
}

TEST(Lora, LoadingLeavesTheAdaptersAtTheirFirstValuesWhichChangeNothing) {
  for (const char* family : testing::fixture_names) {
    Decoder plain(config_in(fixture(family)));
    Decoder model(config_in(fixture(family)));
    apply_lora(model, {.target_modules = {"all-linear"}});
    initialize(plain);
    initialize(model);
    const Parameter a = adapted_weights(model).front().a;
    const Tensor first = a.full();
    hf::load_weights(plain, fixture(family));
    hf::load_weights(model, fixture(family));
    EXPECT_TRUE(testing::identical(a.full(), first));
    EXPECT_GT(sum(abs(first)).item(), 0);
    EXPECT_TRUE(testing::identical(model(first_batch(family)), plain(first_batch(family)))) << family;
  }
}

/// A user's module, with three projections of which the first and the last are adapted.
class Three final : public ResidualModule {
 public:
  explicit Three(DType dtype, double dropout = 0) {
    apply_lora(*this, {.r = 4, .alpha = 6, .dropout = dropout, .target_modules = {"q", "v"}});
    initialize(*this, {.dtype = dtype});
    for (const AdaptedWeight& each : adapted_weights(*this)) each.b.assign(fixed_values(each.b.shape(), 1));
  }

  JointLinear product{*this, 16, {{"q.", 8}, {"k.", 4}, {"v.", 12}}, {.bias = false}};

 private:
  Tensor forward(const Tensor& x, const Tensor& residual) override { return product(x, residual); }
};

TEST(Lora, AnyResidualAndPrecisionGiveTheFormulaAndItsGradient) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Shape& shape : {Shape{3, 5, 24}, Shape{24}, Shape{2, 3, 5, 24}}) {
      Three module(dtype);
      const auto adapted = adapted_weights(module);
      const Tensor weight = concat({adapted[0].merged(), module.product.weights()[1].full(), adapted[1].merged()});
      const Tensor x = variable(fixed_values({3, 5, 16}, 2));
      const Tensor twin = variable(detach(x));
      const Tensor residual = fixed_values(shape, 3);
      const Tensor y = module(x, residual);
      const Tensor expected = linear(twin, weight) + residual;
      backward(sum(y * y));
      backward(sum(expected * expected));
      EXPECT_TRUE(close(y, expected, testing::tolerance_of(dtype)));
      EXPECT_TRUE(close(gradient(x), gradient(twin), testing::tolerance_of(dtype)));
    }
  }
}

TEST(Lora, SelectiveRecomputationSavesMemoryAndChangesNoBitWithOrWithoutAdapters) {
  for (const bool adapted : {false, true}) {
    const auto run = [&](bool selective) {
      Decoder model(config_in(fixture("llama")));
      if (adapted) apply_lora(model, {.dropout = 0.1, .target_modules = {"all-linear"}});
      if (selective) recompute_selectively(model);
      initialize(model);
      for (const AdaptedWeight& each : adapted_weights(model)) each.b.assign(fixed_values(each.b.shape(), 1));
      set_seed(1);
      const int64_t before = memory_stats().used;
      const Tensor loss = model(first_batch("llama"));
      const int64_t kept = memory_stats().used - before;
      backward(loss);
      Tensors gradients;
      for (const Parameter& parameter : model.parameters()) {
        if (parameter.trainable()) gradients.push_back(reshape(parameter.full_gradient(), {-1}));
      }
      return std::pair(kept, concat(gradients));
    };
    const auto [plain_bytes, plain_gradients] = run(false);
    const auto [bytes, gradients] = run(true);
    EXPECT_LT(bytes, plain_bytes) << adapted;
    EXPECT_TRUE(testing::identical(gradients, plain_gradients)) << adapted;
  }
}

TEST(Lora, DropoutReachesOnlyTheAdapters) {
  Three plain(DType::f32);
  Three dropping(DType::f32, 0.5);
  const Tensor x = fixed_values({6, 16}, 2);
  const Tensors expected = split(plain(x), 1, {8, 4, 12});
  const Tensors actual = split(dropping(x), 1, {8, 4, 12});
  EXPECT_FALSE(close(actual[0], expected[0], 0.1));
  EXPECT_TRUE(testing::identical(actual[1], expected[1]));
  const Override evaluating(current_pass().training, false);
  EXPECT_TRUE(testing::identical(dropping(x), plain(x)));
}

TEST(Lora, FrozenWeightsTakeNoGradientAndTheAsShareEachProduct) {
  Three module(DType::f32);
  for (const Parameter& weight : module.product.weights()) EXPECT_FALSE(weight.shard().gradient);
  const Tensor x = variable(fixed_values({6, 16}, 2));
  const Trace trace;
  const Tensor y = module(x);
  const auto products = [&] { return std::ranges::count(trace.events(), "matmul", &TraceEvent::name); };
  EXPECT_EQ(products(), 4);  // the weights, the As and each B
  backward(sum(y));
  EXPECT_EQ(products(), 4 + 4 + 3);  // each of them again for its input's gradient, and the adapters for their own
}

}  // namespace
}  // namespace quern::nn

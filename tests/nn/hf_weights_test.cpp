#include <fstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>
#include <quern/core/raw.h>
#include <quern/nn/hf/weights.h>

#include "fixtures.h"
#include "numerics.h"
#include "scratch.h"

namespace quern::nn::hf {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using testing::config_in;
using ::testing::ElementsAre;
using testing::fixture;
using ::testing::HasSubstr;
using testing::identical;
using ::testing::ThrowsMessage;

using Named = std::map<std::string, Tensor>;

Named weights_of(std::string_view family) {
  const safetensors::Reader file(fixture(family) / "model.safetensors");
  Named weights;
  for (const auto& [name, tensor] : file.tensors()) {
    Shape shape;
    for (const int64_t size : tensor.shape) shape.push_back(size);
    weights[name] = Tensor::from(tensor.values(), shape);
  }
  return weights;
}

class HfWeights : public ::testing::Test {
 protected:
  void save(const Named& weights) const {
    std::vector<safetensors::Entry> entries;
    for (const auto& [name, tensor] : weights) entries.push_back({name, tensor.shape()});
    safetensors::Writer writer(folder / "model.safetensors", entries);
    for (const auto& [name, tensor] : weights) writer.write(tensor.values());
    writer.commit();
  }

  /// Loading the folder gives the fixture's weights, as rounded to `dtype`.
  void expect_loads(std::string_view family, DType dtype = DType::f32) const {
    Decoder model(config_in(fixture(family)));
    initialize(model);
    load_weights(model, folder.path());
    const Named expected = weights_of(family);
    for (const Parameter& parameter : model.parameters()) {
      const Tensor rounded = raw::cast(raw::cast(expected.at(parameter.name()), dtype), DType::f32);
      EXPECT_TRUE(identical(parameter.full(), rounded)) << parameter.name();
    }
  }

  void expect_refused(std::string_view family, const ::testing::Matcher<std::string>& message) const {
    Decoder without_memory(config_in(fixture(family)));
    EXPECT_THAT([&] { check_weights(without_memory, folder.path()); }, ThrowsMessage<InputError>(message));
  }

  void export_fixture(std::string_view family, const ExportOptions& options) const {
    Decoder model(config_in(fixture(family)));
    initialize(model, {.dtype = DType::bf16});
    load_weights(model, fixture(family));
    export_model(model, folder.path(), options);
  }

  int64_t file_count() const { return std::distance(fs::directory_iterator(folder.path()), {}); }

  testing::Scratch folder;
};

TEST_F(HfWeights, AnExportHasTransformersNamesAndTheMasterWeights) {
  for (const char* family : testing::fixture_names) {
    export_fixture(family, {});
    const safetensors::Reader ours(folder / "model.safetensors");
    const safetensors::Reader theirs(fixture(family) / "model.safetensors");
    EXPECT_EQ(ours.tensors().size(), theirs.tensors().size());
    for (const auto& [name, tensor] : theirs.tensors()) {
      EXPECT_EQ(ours.at(name).shape, tensor.shape) << name;
      EXPECT_EQ(ours.at(name).values(), tensor.values()) << name;
    }
    auto config = nlohmann::json::parse(config_in(fixture(family)).json);
    if (config.contains("num_nextn_predict_layers")) config["num_nextn_predict_layers"] = 0;
    EXPECT_EQ(config_in(folder.path()).json, config.dump(2));
  }
}

TEST_F(HfWeights, AShardedExportReplacesASingleFileAndTheReverse) {
  export_fixture("qwen3", {});
  export_fixture("llama", {.dtype = DType::bf16, .max_file_bytes = 1100});
  EXPECT_GT(file_count(), 8);
  EXPECT_THAT(MappedFile(folder / "config.json").text(), HasSubstr(R"("dtype": "bfloat16")"));
  expect_loads("llama", DType::bf16);

  export_fixture("gpt2", {});
  EXPECT_EQ(file_count(), 2);
  expect_loads("gpt2");
}

TEST_F(HfWeights, AProcessThatDoesNotWriteStillJoinsEveryGather) {
  struct Counting : Store {
    void sum_over_processes(const Tensor& x) override { sizes.push_back(x.numel()); }
    std::vector<int64_t> sizes;
  };
  const auto store = std::make_shared<Counting>();
  Decoder model(config_in(fixture("qwen2")));
  const FlatParameters flat(model.parameters(), {}, {}, store);

  export_model(model, folder.path(), {.writes = false});
  EXPECT_EQ(file_count(), 0);
  const std::vector<int64_t> joined = std::exchange(store->sizes, {});
  export_model(model, folder.path(), {.max_file_bytes = 4000});
  EXPECT_EQ(joined.size(), model.parameters().size());
  EXPECT_EQ(joined, store->sizes);
}

TEST_F(HfWeights, EachProcessGetsItsOwnElements) {
  std::map<std::string, std::vector<float>> joined;
  for (int64_t rank = 0; rank < 3; ++rank) {
    Decoder model(config_in(fixture("qwen2")));
    const FlatParameters flat(model.parameters(), {}, {.index = rank, .count = 3}, std::make_shared<Store>());
    load_weights(model, fixture("qwen2"));
    for (const Parameter& parameter : model.parameters()) {
      std::ranges::copy(parameter.shard().master.values(), std::back_inserter(joined[parameter.name()]));
    }
  }
  for (const auto& [name, tensor] : weights_of("qwen2")) EXPECT_EQ(joined.at(name), tensor.values()) << name;
}

TEST_F(HfWeights, AShardOfALargeTensorLoadsWholeAlsoIntoItsComputeCopy) {
  const Shape shape{2201, 1000};
  const Tensor weight = testing::random_values(shape, 1);
  save({{"weight", weight}});
  ModuleBase model;
  const Parameter parameter = model.add_parameter("weight", shape, Init::constant(0));
  const FlatParameters flat({parameter}, {.dtype = DType::bf16}, {.index = 1, .count = 2}, std::make_shared<Store>());
  load_weights(model, folder.path());
  const Tensor expected = raw::slice(raw::reshape(weight, {-1}), 0, parameter.shard().begin, shape.numel());
  EXPECT_TRUE(identical(parameter.shard().master, expected));
  EXPECT_TRUE(identical(raw::cast(parameter.shard().compute, DType::f32), expected));
}

TEST_F(HfWeights, OlderFilesLoad) {
  Named gpt2{{"h.0.attn.bias", Tensor::zeros({1, 1, 15, 15})}, {"h.1.attn.masked_bias", Tensor::zeros({})}};
  for (const auto& [name, tensor] : weights_of("gpt2")) gpt2[name.substr(name.find('.') + 1)] = tensor;
  save(gpt2);
  expect_loads("gpt2");

  Named llama = weights_of("llama");
  llama["model.layers.0.self_attn.rotary_emb.inv_freq"] = Tensor::zeros({4});
  save(llama);
  expect_loads("llama");
}

TEST_F(HfWeights, FusedExpertsLoad) {
  Named fused;
  const Named weights = weights_of("mixtral");
  for (const auto& [name, tensor] : weights) {
    if (!name.contains("block_sparse_moe")) fused[name] = tensor;
  }
  for (const char* layer : {"model.layers.0.", "model.layers.1."}) {
    const auto fuse = [&](const std::vector<std::string>& names) {
      Tensors parts;
      for (int expert = 0; expert < 4; ++expert) {
        for (const std::string& name : names) {
          parts.push_back(weights.at(fmt::format("{}block_sparse_moe.experts.{}.{}.weight", layer, expert, name)));
        }
      }
      return reshape(concat(parts), {4, -1, parts.front().size(1)});
    };
    const std::string mlp = fmt::format("{}mlp.", layer);
    fused[mlp + "gate.weight"] = weights.at(fmt::format("{}block_sparse_moe.gate.weight", layer));
    fused[mlp + "experts.gate_up_proj"] = fuse({"w1", "w3"});
    fused[mlp + "experts.down_proj"] = fuse({"w2"});
  }
  save(fused);
  expect_loads("mixtral");

  fused["model.layers.1.mlp.experts.down_proj"] = Tensor::zeros({4, 10, 12});
  save(fused);
  expect_refused("mixtral",
                 ::testing::EndsWith("shape: model.layers.1.mlp.experts.down_proj is [4, 10, 12] and not [4, 12, 10]"));
}

TEST_F(HfWeights, TheMultiTokenLayerIsSkippedAloudButAnOrdinaryOneIsNot) {
  Named weights = weights_of("deepseek_v3");
  weights["model.layers.2.input_layernorm.weight"] = Tensor::zeros({12});
  save(weights);
  expect_refused("deepseek_v3", HasSubstr("unexpected: model.layers.2."));

  weights["model.layers.2.eh_proj.weight"] = Tensor::zeros({12, 24});
  save(weights);
  Decoder model(config_in(fixture("deepseek_v3")));
  EXPECT_THAT(check_weights(model, folder.path()), ElementsAre(HasSubstr("2 tensors of model.layers.2.*")));
  EXPECT_THAT(check_weights(model, fixture("deepseek_v3")), ElementsAre());
  expect_loads("deepseek_v3");
}

TEST_F(HfWeights, RouterBiasesAreExportedUnrounded) {
  export_fixture("deepseek_v3", {.dtype = DType::bf16});
  const std::string name = "model.layers.1.mlp.gate.e_score_correction_bias";
  EXPECT_EQ(safetensors::Reader(folder / "model.safetensors").at(name).values(),
            weights_of("deepseek_v3").at(name).values());
}

TEST_F(HfWeights, ABiasThatTheFamilyLacksStartsAtZeroAndIsNotExported) {
  DecoderConfig config = config_in(fixture("mixtral"));
  EXPECT_TRUE(can_export(config));
  config.balancing = Balancing::bias;
  EXPECT_FALSE(can_export(config));
  Decoder model(config);
  initialize(model);
  EXPECT_THAT(load_weights(model, fixture("mixtral")), ElementsAre(HasSubstr("no router biases")));
  EXPECT_THAT([&] { export_model(model, folder.path()); }, ThrowsMessage<InputError>(HasSubstr("balancing")));
  EXPECT_EQ(file_count(), 0);

  Named weights = weights_of("deepseek_v3");
  weights.erase("model.layers.1.mlp.gate.e_score_correction_bias");
  save(weights);
  expect_refused("deepseek_v3", HasSubstr("missing: model.layers.1.mlp.gate.e_score_correction_bias"));
}

TEST_F(HfWeights, ATiedWeightLoadsUnderEitherNameOrBothIfTheyAgree) {
  Named weights = weights_of("qwen2");
  weights["lm_head.weight"] = weights.at("model.embed_tokens.weight");
  save(weights);
  expect_loads("qwen2");

  weights["model.embed_tokens.weight"] = Tensor::zeros(weights.at("lm_head.weight").shape());
  save(weights);
  EXPECT_THAT([&] { expect_loads("qwen2"); }, ThrowsMessage<InputError>(HasSubstr("tie_word_embeddings")));

  weights.erase("model.embed_tokens.weight");
  save(weights);
  expect_loads("qwen2");
}

TEST_F(HfWeights, EveryKindOfMisfitIsListedAtOnce) {
  Named weights = weights_of("qwen3");
  weights.erase("lm_head.weight");
  weights["score.weight"] = Tensor::zeros({2, 16});
  weights["model.layers.1.mlp.up_proj.weight"] = Tensor::zeros({16, 20});
  save(weights);
  expect_refused("qwen3", AllOf(HasSubstr("missing: lm_head.weight\n"), HasSubstr("unexpected: score.weight\n"),
                                HasSubstr("model.layers.1.mlp.up_proj.weight is [16, 20] and not [20, 16]")));
  expect_refused("gpt2", HasSubstr("and 20 more"));
}

TEST_F(HfWeights, QuantizedWeightsAreRefused) {
  std::string content(MappedFile(fixture("llama") / "model.safetensors").text());
  std::ofstream(folder / "model.safetensors") << content.replace(content.find("F32"), 3, "I32");
  expect_refused("llama", AllOf(HasSubstr("quantized"), HasSubstr("lm_head.weight is I32")));

  save(weights_of("llama"));
  std::ofstream(folder / "config.json") << R"({"quantization_config": {"quant_method": "fp8"}})";
  expect_refused("llama", HasSubstr("quantization_config"));
}

TEST_F(HfWeights, AnAdapterBesideTheWeightsIsRefused) {
  save(weights_of("llama"));
  std::ofstream(folder / "adapter_config.json") << "{}";
  expect_refused("llama", HasSubstr("holds an adapter"));
}

TEST_F(HfWeights, AConfigThatWasEditedIntoAnotherModelIsNotExported) {
  DecoderConfig config = config_in(fixture("mixtral"));
  config.routing.k = 1;
  Decoder model(config);
  initialize(model);
  EXPECT_TRUE(testing::fails_with("another model", [&] { export_model(model, folder.path()); }));
  config.attention_scale = 0;
  EXPECT_TRUE(testing::fails_with("attention_scale is 0", [&] { Decoder{config}; }));
}

TEST_F(HfWeights, MissingFilesAndABadIndexAreNamed) {
  expect_refused("llama", HasSubstr("no model.safetensors"));
  const auto index = [&](const char* text) { std::ofstream(folder / "model.safetensors.index.json") << text; };
  index(R"({"weight_map": {"a": "gone.safetensors"}})");
  expect_refused("llama", HasSubstr("gone.safetensors"));
  index(R"({"weight_map": {"a": "sub/part.safetensors"}})");
  expect_refused("llama", HasSubstr("not the name of a file beside it"));
  index("{}");
  expect_refused("llama", HasSubstr("no weight_map"));

  for (const char* part : {"1", "2"}) fs::copy(fixture("llama") / "model.safetensors", folder / part);
  index(R"({"weight_map": {"a": "1", "b": "2"}})");
  expect_refused("llama", HasSubstr("in two files"));
}

}  // namespace
}  // namespace quern::nn::hf

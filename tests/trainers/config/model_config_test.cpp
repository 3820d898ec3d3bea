#include "../scratch_folder.h"

namespace quern::trainers {
namespace {

using ::testing::HasSubstr;

class ModelConfigTest : public InScratchFolder {
 protected:
  static inline const std::string no_model = base_yaml.substr(base_yaml.find("data:"));
  static inline const auto tokenizer = std::filesystem::absolute("tests/fixtures/tokenizers/byte_level/tokenizer.json");

  static void write_gpt2(const std::string& more = "") {
    write("gpt2/config.json", R"({
  "model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_positions": 16,
  "n_head": 4,
  "vocab_size": 300, "eos_token_id": 299, "unheard_of": 1)" +
                                  more + "}");
  }
};

TEST_F(ModelConfigTest, InlineKeysOverrideTheConfigJson) {
  write_gpt2();
  const auto decoder =
      load({"model.config=gpt2/config.json", "model.n_layer='3'", "model.attn_pdrop=25e-2"}, no_model).model.decoder;
  EXPECT_EQ(decoder.family, nn::Family::gpt2);
  EXPECT_EQ(decoder.width, 32);
  EXPECT_EQ(decoder.layers, 3);
  EXPECT_EQ(decoder.attention_dropout, 0.25F);
  EXPECT_EQ(decoder.vocab_size, 300);
  EXPECT_THAT(decoder.json, HasSubstr(R"("eos_token_id": 299)"));
}

TEST_F(ModelConfigTest, AnOverrideReachesIntoAMapping) {
  const Config config = load({"model.rope_scaling={rope_type: linear, factor: 2}", "model.rope_scaling.factor=4"});
  EXPECT_EQ(config.model.decoder.rope.frequencies.at(0), 0.25F);
}

TEST_F(ModelConfigTest, AnInlineRopeKeyWinsOverEitherSpellingOfTheFile) {
  const std::string scaling = R"("factor": 4, "unheard_of": 1, "original_max_position_embeddings": 32)";
  write("old.json", R"({"model_type": "llama", "rope_theta": 500, "rope_scaling": {"type": "yarn", )" + scaling + "}}");
  write("new.json",
        R"({"model_type": "llama", "rope_parameters": {"rope_type": "yarn", "rope_theta": 500, )" + scaling + "}}");
  const std::string longer = "{rope_type: yarn, factor: 8, original_max_position_embeddings: 32}";
  const std::string same = "{rope_type: yarn, factor: 4, original_max_position_embeddings: 32}";
  for (const auto& [word, theta, expected] : std::vector<std::tuple<std::string, int, std::string>>{
           {"rope_scaling=null", 500, "null"},
           {"rope_scaling={rope_type: yarn, factor: 2}", 500, "{rope_type: yarn, factor: 2}"},
           {"rope_parameters={rope_type: linear, factor: 2}", 500, "{rope_type: linear, factor: 2}"},
           {"rope_scaling.factor=8", 500, longer},
           {"rope_parameters.factor=8", 500, longer},
           {"rope_scaling.type=linear", 500, "{rope_type: linear, factor: 4}"},
           {"rope_theta=90", 90, same},
           {"rope_parameters.rope_theta=90", 90, same}}) {
    const auto rope =
        load({fmt::format("model={{rope_theta: {}, rope_scaling: {}}}", theta, expected)}).model.decoder.rope;
    for (const std::string file : {"old.json", "new.json"}) {
      const Config config = load({"model.config=" + file, "model." + word}, no_model);
      EXPECT_EQ(config.model.decoder.rope, rope) << file << " " << word;
      EXPECT_EQ(load({}, to_yaml(config)).model.decoder.rope, rope) << file << " " << word;
    }
  }
}

TEST_F(ModelConfigTest, AMisspeltRopeKeyIsRefused) {
  EXPECT_THAT(loading({"model.rope_parameters.rope_thta=50"}), refused_with("model.rope_parameters.rope_theta?"));
  EXPECT_THAT(loading({"model.rope_scaling={type: yarn, facter: 2}"}), refused_with("model.rope_scaling.factor?"));
  EXPECT_THAT(loading({"model.rope_scaling.zzzzz=1"}), refused_with("The keys of model.rope_scaling are rope_type"));
}

TEST_F(ModelConfigTest, ALaterMappingKeepsTheFieldsThatItDoesNotGive) {
  const auto lora = load({"model.lora={r: 2, dropout: 0.5}", "model.lora={dropout: 0.25}"}).model.lora.value();
  EXPECT_EQ(lora.r, 2);
  EXPECT_EQ(lora.dropout, 0.25);
}

TEST_F(ModelConfigTest, ADenseModelHasNoZLoss) {
  EXPECT_THAT(loading({"model.z_loss_coef=1e-4"}), refused_with("the routers'"));
}

TEST_F(ModelConfigTest, ANewModelOnTextGetsTheVocabularyOfBytes) {
  const Config text = load();
  EXPECT_TRUE(text.data.tokenizer.value().is_bytes());
  EXPECT_EQ(text.model.decoder.vocab_size, 256);
  EXPECT_THAT(text.model.decoder.json, HasSubstr(R"("bos_token_id": null)"));
  EXPECT_EQ(load({"data.train=a.bin", "data.tokenizer=bytes"}).model.decoder.vocab_size, 256);

  write("shards/0.bin", "ab");
  const Config tokens = load({"data.train=shards/*"});
  EXPECT_FALSE(tokens.data.tokenizer.has_value());
  EXPECT_EQ(tokens.model.decoder.vocab_size, 32000);
}

TEST_F(ModelConfigTest, TheTokenizerGivesWhatTheModelsKeysLeaveOut) {
  const auto decoder = load({"data.tokenizer=" + tokenizer.string()}).model.decoder;
  EXPECT_EQ(decoder.vocab_size, 665);
  EXPECT_THAT(decoder.json, ::testing::AllOf(HasSubstr(R"("bos_token_id": 1,)"), HasSubstr(R"("eos_token_id": 2,)")));
  EXPECT_EQ(load({"data.tokenizer=" + tokenizer.string(), "model.vocab_size=704"}).model.decoder.vocab_size, 704);
  EXPECT_THAT(loading({"data.tokenizer=absent.json"}), refused_with("data.tokenizer: ", "absent.json"));

  write("ids.jsonl", R"({"input_ids": [1, 2], "labels": [1, 2]})");
  EXPECT_FALSE(load({"data.train=ids.jsonl"}).data.tokenizer.has_value());
}

TEST_F(ModelConfigTest, APretrainedModelBringsItsTokenizer) {
  write_gpt2();
  copy_file(tokenizer, "gpt2/tokenizer.json");
  EXPECT_EQ(load({"model.from_pretrained=gpt2"}, no_model).data.tokenizer.value().vocab_size(), 665);
  EXPECT_TRUE(load({"model.from_pretrained=gpt2", "data.train=a.bin"}, no_model).data.tokenizer.has_value());
}

TEST_F(ModelConfigTest, UnknownKeysGetTheNearestName) {
  EXPECT_THAT(loading({"model.hiden_size=8"}), refused_with("model.hiden_size", "mean model.hidden_size?"));
  EXPECT_THAT(loading({"model.n_embd=8"}), refused_with("model.n_embd is not a key", "hidden_size"));
  EXPECT_THAT(loading({"model.from_pretrianed=x"}, no_model), refused_with("mean model.from_pretrained?"));
  EXPECT_THAT(loading({"model.hidden_size=8"}, no_model), refused_with("there is no model"));
}

TEST_F(ModelConfigTest, ABadValueGetsItsFileAndLine) {
  EXPECT_THAT(loading({}, no_model + "model:\n  model_type: llama\n  hidden_size: 1e-4x\n"),
              refused_with("run.yaml:11: model.hidden_size", "1e-4x"));
  EXPECT_THAT(loading({"model.model_type=bert"}), refused_with("override", "bert", "llama"));
  write_gpt2();
  EXPECT_THAT(loading({"model.config=gpt2/config.json", "model.n_embd=30"}, no_model),
              refused_with("gpt2/config.json:3: n_head"));
  write_gpt2(",");
  EXPECT_THAT(loading({"model.config=gpt2/config.json"}, no_model), refused_with("gpt2/config.json", "line 4"));
}

TEST_F(ModelConfigTest, OnlyLearnedPositionsLimitTheSample) {
  EXPECT_NO_THROW(load({"model.max_position_embeddings=2"}));
  EXPECT_NO_THROW(load({"model.model_type=gpt2", "model.n_positions=4"}));
  EXPECT_THAT(loading({"model.model_type=gpt2", "model.n_positions=3"}),
              refused_with("data.seq_len is 4 (run.yaml:5)", "model.n_positions", "3 positions"));
}

TEST_F(ModelConfigTest, APretrainedModelReadsTextAsBytesOnlyWhenTold) {
  write_gpt2();
  EXPECT_THAT(loading({"model.from_pretrained=gpt2"}, no_model),
              refused_with("own tokenizer", "data.tokenizer: bytes"));
  EXPECT_NO_THROW(load({"model.from_pretrained=gpt2", "data.tokenizer=bytes"}, no_model));
  EXPECT_NO_THROW(load({"model.from_pretrained=gpt2", "data.train=a.bin"}, no_model));
  EXPECT_THAT(loading({"model.from_pretrained=org/name", "data.train=a.bin"}, no_model),
              refused_with("org/name is not a folder"));
}

TEST_F(ModelConfigTest, QuantizationMattersOnlyForPretrainedWeights) {
  write_gpt2(R"(, "quantization_config": {"bits": 4})");
  EXPECT_NO_THROW(load({"model.config=gpt2/config.json"}, no_model));
  EXPECT_THAT(loading({"model.from_pretrained=gpt2", "data.train=a.bin"}, no_model),
              refused_with("gpt2/config.json:4: quantization_config"));
}

}  // namespace
}  // namespace quern::trainers

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <quern/nn/hf/config.h>

namespace quern::nn::hf {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::FloatEq;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

DecoderConfig parse(std::string_view model_type, std::string_view keys) {
  return parse_config(fmt::format(R"({{"model_type": "{}"{}{}}})", model_type, keys.empty() ? "" : ",", keys));
}

void expect_refused(std::string_view model_type, std::string_view keys, const std::string& key,
                    const std::string& reason = "") {
  EXPECT_THAT([&] { parse(model_type, keys); },
              ::testing::Throws<ConfigError>(
                  AllOf(::testing::Property(&ConfigError::key, key),
                        ::testing::Property(&ConfigError::what, AllOf(HasSubstr(key), HasSubstr(reason))))))
      << keys;
}

/// Before any scaling, the frequencies are 1, 0.1, 0.01 and 0.001.
RopeConfig scaled(std::string_view scaling) {
  return parse("llama", fmt::format(R"("head_dim": 8, "rope_scaling": {{{}}})", scaling)).rope;
}

auto frequencies_are(const std::vector<float>& expected) { return Pointwise(FloatEq(), expected); }

TEST(HfConfig, AbsentKeysTakeTheFamilysDefaults) {
  const DecoderConfig llama = parse("llama", R"("num_attention_heads": 16, "head_dim": null)");
  EXPECT_EQ(std::tuple(llama.width, llama.mlp_width, llama.head_dim), std::tuple(4096, 11008, 256));
  EXPECT_EQ(llama.attention_scale, 1.0F / 16);
  EXPECT_FALSE(llama.tie_embeddings || llama.qkv_bias);

  const DecoderConfig qwen2 = parse("qwen2", R"("num_attention_heads": 64)");
  EXPECT_EQ(std::tuple(qwen2.key_heads, qwen2.head_dim), std::tuple(64, 64));
  EXPECT_TRUE(qwen2.qkv_bias && !qwen2.attention_out_bias);
  EXPECT_EQ(parse("qwen3", R"("hidden_size": 64, "num_attention_heads": 2)").head_dim, 128);

  const DecoderConfig gpt2 = parse("gpt2", R"("n_inner": null)");
  EXPECT_EQ(std::tuple(gpt2.width, gpt2.mlp_width, gpt2.max_positions), std::tuple(768, 3072, 1024));
  EXPECT_EQ(gpt2.activation, Activation::gelu_tanh);
  EXPECT_EQ(gpt2.residual_dropout, 0.1F);
  EXPECT_TRUE(gpt2.tie_embeddings && gpt2.rope.frequencies.empty());
}

TEST(HfConfig, OldAndNewSpellingsMakeTheSameModel) {
  const DecoderConfig old =
      parse("llama", R"("rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "float16")");
  const DecoderConfig recent = parse(
      "llama", R"("rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}, "dtype": "float16")");
  EXPECT_EQ(old.rope.frequencies, recent.rope.frequencies);
  EXPECT_EQ(old.json, recent.json);
  EXPECT_NE(old.rope.frequencies,
            parse("llama", R"("rope_scaling": {"type": "linear", "factor": 2})").rope.frequencies);

  EXPECT_EQ(parse("gpt2",
                  R"("hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 5)")
                .json,
            parse("gpt2", R"("n_embd": 8, "n_head": 2, "n_layer": 3, "n_positions": 5)").json);
}

TEST(HfConfig, TwoSpellingsThatDisagreeAreRefused) {
  expect_refused("gpt2", R"("n_embd": 24, "hidden_size": 48)", "hidden_size", "n_embd");
  expect_refused("llama", R"("rope_theta": 10, "rope_parameters": {"rope_theta": 20})", "rope_theta");
}

TEST(HfConfig, RopeScalingsGiveTransformersFrequencies) {
  EXPECT_THAT(scaled("").frequencies, frequencies_are({1, 0.1F, 0.01F, 0.001F}));
  EXPECT_THAT(scaled(R"("type": "linear", "factor": 4)").frequencies,
              frequencies_are({0.25F, 0.025F, 0.0025F, 0.00025F}));
  EXPECT_THAT(scaled(R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                        "original_max_position_embeddings": 1024)")
                  .frequencies,
              frequencies_are({1, 0.1F, 0.0030867606F, 0.00012500001F}));

  const RopeConfig yarn = scaled(R"("type": "yarn", "factor": 4)");
  EXPECT_THAT(yarn.frequencies, frequencies_are({1, 0.1F, 0.0062499996F, 0.00025000001F}));
  EXPECT_FLOAT_EQ(yarn.amplitude, 1.1386294F);
  const RopeConfig tuned = scaled(R"("type": "yarn", "factor": 40, "beta_fast": 16, "beta_slow": 2, "truncate": false,
                                     "mscale": 0.7, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096)");
  EXPECT_THAT(tuned.frequencies, frequencies_are({1, 0.1F, 0.0057901046F, 2.4999999e-05F}));
  EXPECT_FLOAT_EQ(tuned.amplitude, 0.919156F);
  EXPECT_EQ(scaled(R"("type": "yarn", "factor": 4, "attention_factor": 1.5)").amplitude, 1.5F);
}

TEST(HfConfig, MathsThatWeLackIsRefusedByName) {
  expect_refused("bert", "", "model_type", "llama, qwen2, qwen3, gpt2");
  expect_refused("llama", R"("hidden_act": "mish")", "hidden_act", "mish");
  expect_refused("llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "rope_scaling", "dynamic");
  expect_refused("llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor");
  expect_refused("qwen3", R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters", "partial");
  expect_refused("qwen2", R"("use_sliding_window": true)", "use_sliding_window");
  expect_refused("qwen3", R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types");
  expect_refused("gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx");
  expect_refused("gpt2", R"("add_cross_attention": true)", "add_cross_attention");
}

TEST(HfConfig, TheExpertCountHasThreeSpellings) {
  for (const char* family : {"mixtral", "qwen3_moe", "deepseek_v3"}) {
    for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
      const DecoderConfig model = parse(family, fmt::format(R"("{}": 32)", key));
      EXPECT_EQ(model.experts, 32);
      EXPECT_EQ(model.json, parse(family, R"("num_experts": 32)").json);
      expect_refused(family, fmt::format(R"("{}": 1000000)", key), key);
    }
  }
  expect_refused("mixtral", R"("num_experts": 4, "num_local_experts": 8)", "num_experts", "num_local_experts");
}

TEST(HfConfig, TheFamiliesWithExpertsHaveTheirOwnDefaults) {
  const DecoderConfig mixtral = parse("mixtral", "");
  EXPECT_EQ(std::tuple(mixtral.experts, mixtral.routing.k, mixtral.norm_eps), std::tuple(8, 2, 1e-5F));
  EXPECT_EQ(mixtral.rope.frequencies, parse("llama", R"("rope_theta": 1e6)").rope.frequencies);
  EXPECT_EQ(mixtral.balancing, Balancing::aux);
  EXPECT_EQ(parse("deepseek_v3", "").balancing, Balancing::bias);
  EXPECT_FALSE(parse("qwen3_moe", "").routing.normalize);
  EXPECT_TRUE(parse("qwen3_moe", R"("norm_topk_prob": true)").routing.normalize);
  EXPECT_EQ(parse("deepseek_v3", R"("num_hidden_layers": 3)").experts, 0);
}

TEST(HfConfig, ExpertsThatWeLackOrThatCannotBeAreRefusedByName) {
  expect_refused("mixtral", R"("sliding_window": 4096)", "sliding_window");
  expect_refused("mixtral", R"("router_jitter_noise": 0.01)", "router_jitter_noise");
  expect_refused("mixtral", R"("hidden_act": "gelu")", "hidden_act", "silu");
  expect_refused("mixtral", R"("num_experts_per_tok": 9)", "num_experts_per_tok", "1 to 8");
  expect_refused("qwen3_moe", R"("use_sliding_window": true)", "use_sliding_window");
  expect_refused("qwen3_moe", R"("mlp_only_layers": [0, -1])", "mlp_only_layers");
  expect_refused("deepseek_v3", R"("scoring_func": "softmax")", "scoring_func");
  expect_refused("deepseek_v3", R"("topk_method": "greedy")", "topk_method");
  expect_refused("deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq");
  expect_refused("deepseek_v3", R"("num_key_value_heads": 8)", "num_key_value_heads");
  expect_refused("deepseek_v3", R"("qk_rope_head_dim": 7)", "qk_rope_head_dim", "even");
  expect_refused("deepseek_v3", R"("head_dim": 128)", "head_dim", "64");
  expect_refused("deepseek_v3", R"("n_group": 7)", "n_group", "256 experts");
  expect_refused("deepseek_v3", R"("n_group": 64, "topk_group": 1)", "num_experts_per_tok", "only 4");
}

TEST(HfConfig, AnInactiveFeatureIsAccepted) {
  EXPECT_NO_THROW(parse("qwen2", R"("use_sliding_window": false, "sliding_window": 64, "max_window_layers": 2)"));
  EXPECT_NO_THROW(parse("qwen2", R"("use_sliding_window": true, "max_window_layers": 32)"));
  EXPECT_NO_THROW(parse("qwen3", R"("use_sliding_window": true, "sliding_window": null)"));
  EXPECT_NO_THROW(parse("llama", R"("partial_rotary_factor": 1.0, "rope_scaling": null)"));
}

TEST(HfConfig, BadValuesAreRefusedWithTheirKey) {
  for (const char* value : {"0", "-8", "64.5", "\"64\"", "true", "65536", "18446744073709551615"}) {
    expect_refused("llama", fmt::format(R"("hidden_size": {})", value), "hidden_size", value);
  }
  expect_refused("llama", R"("num_key_value_heads": 5)", "num_key_value_heads", "divide");
  expect_refused("llama", R"("head_dim": 7)", "head_dim", "even");
  expect_refused("qwen3", R"("head_dim": 514)", "head_dim", "512");
  expect_refused("qwen2", R"("hidden_size": 96)", "num_attention_heads", "head_dim 3");
  expect_refused("llama", R"("pad_token_id": 32000)", "pad_token_id");
  expect_refused("llama", R"("rms_norm_eps": 0)", "rms_norm_eps");
  expect_refused("llama", R"("tie_word_embeddings": "yes")", "tie_word_embeddings");
  expect_refused("llama", R"("rope_scaling": {"type": "linear"})", "rope_scaling", "factor is missing");
  expect_refused("llama", R"("rope_scaling": {"factor": 2})", "rope_scaling", "rope_type is missing");
  expect_refused("llama", R"("rope_parameters": {"rope_type": "default", "factor": 2})", "rope_parameters", "a factor");
  expect_refused("gpt2", R"("n_head": 5)", "n_head", "divide");
  expect_refused("gpt2", R"("hidden_size": 0)", "hidden_size");
  expect_refused("gpt2", R"("attn_pdrop": 1)", "attn_pdrop");
}

TEST(HfConfig, TextThatIsNoJsonObjectIsAnInputError) {
  EXPECT_THAT([] { parse_config("{\n\"a\": }"); }, ThrowsMessage<InputError>(HasSubstr("line 2")));
  EXPECT_THROW(parse_config("[]"), InputError);
  EXPECT_THROW(parse("llama", "\"a\":" + std::string(100'000, '[') + std::string(100'000, ']')), InputError);
}

TEST(HfConfig, TheExportedConfigIsExplicitAndStable) {
  const DecoderConfig model = parse("qwen2", R"("num_attention_heads": 8, "mine": [1], "quantization_config": {},
                                                "rope_parameters": {"rope_type": "yarn", "factor": 2})");
  const auto exported = nlohmann::json::parse(model.json);
  EXPECT_EQ(exported.at("num_key_value_heads"), 8);  // transformers would take 32
  EXPECT_EQ(exported.at("architectures").at(0), "Qwen2ForCausalLM");
  EXPECT_EQ(exported.at("mine").at(0), 1);
  EXPECT_FALSE(exported.contains("quantization_config"));
  EXPECT_EQ(parse_config(model.json).json, model.json);
  EXPECT_EQ(parse_config(model.json).rope.frequencies, model.rope.frequencies);
}

TEST(HfConfig, EachFamilyListsItsOwnKeys) {
  EXPECT_THAT(config_keys("gpt2"), IsSupersetOf({"model_type", "n_embd", "hidden_size", "n_inner", "torch_dtype"}));
  EXPECT_THAT(config_keys("qwen2"), IsSupersetOf({"rope_theta", "rope_parameters", "head_dim", "sliding_window"}));
  EXPECT_THAT(config_keys("gpt2"), Not(Contains("rope_theta")));
  EXPECT_THROW(config_keys("bert"), ConfigError);
}

}  // namespace
}  // namespace quern::nn::hf

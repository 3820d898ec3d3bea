#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include <quern/core/io/json.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/hf/families.h>

namespace quern::nn::hf {
namespace {

using nlohmann::json;

constexpr int64_t max_vocab_size = int64_t{1} << 24;
constexpr int64_t max_learned_positions = int64_t{1} << 24;

Activation read_activation(ConfigReader& in, const std::string& key, const std::string& fallback) {
  static constexpr auto names = std::to_array<std::pair<std::string_view, Activation>>({
      {"silu", Activation::silu},
      {"swish", Activation::silu},
      {"gelu", Activation::gelu},
      {"gelu_python", Activation::gelu},
      {"gelu_new", Activation::gelu_tanh},
      {"gelu_fast", Activation::gelu_tanh},
      {"gelu_accurate", Activation::gelu_tanh},
      {"gelu_pytorch_tanh", Activation::gelu_tanh},
      {"gelu_python_tanh", Activation::gelu_tanh},
      {"relu", Activation::relu},
  });
  const std::string given = in.text(key, fallback);
  for (const auto& [name, activation] : names) {
    if (name == given) return activation;
  }
  in.refuse(key, "Quern has silu, gelu, gelu_new, gelu_pytorch_tanh and relu");
}

float inverse_root(int64_t head_dim) { return static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim))); }

void require_whole_heads(const ConfigReader& in, const DecoderConfig& model, const std::string& heads_key) {
  if (model.width % model.heads != 0) in.refuse(heads_key, fmt::format("it must divide the width, {}", model.width));
}

void refuse_sliding_layers(ConfigReader& in, int64_t layers) {
  const bool has_window = has_sliding_window(in);
  const bool reached = in.integer("max_window_layers", 28, 0, INT32_MAX) < layers;
  if (!in.has("layer_types")) {
    if (has_window && reached) in.lacks("use_sliding_window", false, "sliding-window attention");
    return;
  }
  const json types = in.peek("layer_types");
  if (!types.is_array() || !std::ranges::all_of(types, [](const json& type) { return type == "full_attention"; })) {
    in.refuse("layer_types", "Quern has only full_attention");
  }
  in.set("layer_types", std::vector<std::string>(layers, "full_attention"));
}

DecoderConfig read_llama(ConfigReader& in) {
  DecoderConfig model = read_rotary_decoder(in, {.vocab_size = 32000, .mlp_width = 11008, .max_positions = 2048});
  require_whole_heads(in, model, "num_attention_heads");
  model.qkv_bias = model.attention_out_bias = in.flag("attention_bias", false);
  model.mlp_bias = in.flag("mlp_bias", false);
  in.peek("pretraining_tp");
  return model;
}

DecoderConfig read_qwen2(ConfigReader& in) {
  DecoderConfig model = read_rotary_decoder(in, {.vocab_size = 151936, .mlp_width = 22016, .max_positions = 32768});
  model.qkv_bias = true;
  refuse_sliding_layers(in, model.layers);
  return model;
}

DecoderConfig read_qwen3(ConfigReader& in) {
  DecoderConfig model =
      read_rotary_decoder(in, {.vocab_size = 151936, .mlp_width = 22016, .max_positions = 32768, .head_dim = 128});
  model.qkv_bias = model.attention_out_bias = in.flag("attention_bias", false);
  refuse_sliding_layers(in, model.layers);
  return model;
}

DecoderConfig read_gpt2(ConfigReader& in) {
  // Read under the name that the user wrote, so that an error points at it.
  const auto size = [&](const std::string& key, const std::string& alias, int64_t fallback, int64_t most) {
    const int64_t value = in.integer(in.has(alias) ? alias : key, fallback, 1, most);
    in.rename(alias, key);
    return value;
  };
  const std::string heads_key = in.has("num_attention_heads") ? "num_attention_heads" : "n_head";
  DecoderConfig model;
  model.vocab_size = in.integer("vocab_size", 50257, 1, max_vocab_size);
  model.width = size("n_embd", "hidden_size", 768, max_width);
  model.layers = size("n_layer", "num_hidden_layers", 12, max_layers);
  model.max_positions = size("n_positions", "max_position_embeddings", 1024, max_learned_positions);
  model.heads = model.key_heads = in.integer(heads_key, 12, 1, max_width);
  require_whole_heads(in, model, heads_key);
  in.rename("num_attention_heads", "n_head");
  model.head_dim = model.width / model.heads;
  model.mlp_width = in.has("n_inner") ? in.integer("n_inner", {}, 1, max_mlp_width) : 4 * model.width;

  model.activation = read_activation(in, "activation_function", "gelu_new");
  model.norm_eps = static_cast<float>(in.number("layer_norm_epsilon", 1e-5, 1e-30, 1));
  model.attention_scale = in.flag("scale_attn_weights", true) ? inverse_root(model.head_dim) : 1;
  model.qkv_bias = model.attention_out_bias = model.mlp_bias = true;
  model.tie_embeddings = in.flag("tie_word_embeddings", true);
  model.embedding_dropout = in.dropout("embd_pdrop", 0.1);
  model.attention_dropout = in.dropout("attn_pdrop", 0.1);
  model.residual_dropout = in.dropout("resid_pdrop", 0.1);

  in.lacks("scale_attn_by_inverse_layer_idx", false, "attention scale that depends on the layer");
  for (const char* inert : {"n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
                            "summary_proj_to_labels", "summary_type", "summary_use_proj"}) {
    in.peek(inert);
  }
  return model;
}

struct FamilyEntry {
  std::string_view model_type;
  std::string_view architecture;
  Family family;
  DecoderConfig (*read)(ConfigReader&);
};

constexpr std::array families{
    FamilyEntry{"llama", "LlamaForCausalLM", Family::llama, read_llama},
    FamilyEntry{"qwen2", "Qwen2ForCausalLM", Family::qwen2, read_qwen2},
    FamilyEntry{"qwen3", "Qwen3ForCausalLM", Family::qwen3, read_qwen3},
    FamilyEntry{"gpt2", "GPT2LMHeadModel", Family::gpt2, read_gpt2},
    FamilyEntry{"mixtral", "MixtralForCausalLM", Family::mixtral, read_mixtral},
    FamilyEntry{"qwen3_moe", "Qwen3MoeForCausalLM", Family::qwen3_moe, read_qwen3_moe},
    FamilyEntry{"deepseek_v3", "DeepseekV3ForCausalLM", Family::deepseek_v3, read_deepseek_v3},
};

const FamilyEntry& read_family(ConfigReader& in) {
  const json model_type = in.peek("model_type");
  std::string known;
  for (const FamilyEntry& entry : families) {
    if (model_type == entry.model_type) return entry;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", entry.model_type);
  }
  in.refuse("model_type", "it must be one of " + known);
}

DecoderConfig read_model(ConfigReader& in) {
  const FamilyEntry& entry = read_family(in);
  DecoderConfig model = entry.read(in);
  model.family = entry.family;
  model.init_std = static_cast<float>(in.number("initializer_range", 0.02, 0, 1));

  in.lacks("add_cross_attention", false, "cross-attention");
  in.lacks("is_encoder_decoder", false, "encoder");
  in.lacks("is_causal", true, "bidirectional attention");
  in.lacks("pruned_heads", json::object(), "pruned heads");
  in.lacks("per_layer_config", json::object(), "layers that differ in their config");
  for (const char* inert : {"bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params", "use_cache"}) {
    in.peek(inert);
  }
  // These describe the files that the config came with, and would be untrue of an export.
  for (const char* stale : {"_name_or_path", "auto_map", "dtype", "quantization_config", "torch_dtype",
                            "transformers_version", "transformers_weights"}) {
    in.drop(stale);
  }
  in.set("architectures", json::array({entry.architecture}));
  model.json = in.object().dump(2);
  return model;
}

}  // namespace

DecoderConfig read_decoder(ConfigReader& in, const Defaults& defaults) {
  DecoderConfig model;
  model.vocab_size = in.integer("vocab_size", defaults.vocab_size, 1, max_vocab_size);
  model.width = in.integer("hidden_size", defaults.width, 1, max_width);
  model.mlp_width = in.integer("intermediate_size", defaults.mlp_width, 1, max_mlp_width);
  model.layers = in.integer("num_hidden_layers", defaults.layers, 1, max_layers);
  model.activation = read_activation(in, "hidden_act", "silu");
  model.norm_eps = static_cast<float>(in.number("rms_norm_eps", defaults.norm_eps, 1e-30, 1));
  model.tie_embeddings = in.flag("tie_word_embeddings", false);
  if (in.has("pad_token_id")) {  // a negative one counts from the end, as in PyTorch
    const int64_t token = in.integer("pad_token_id", {}, -model.vocab_size, model.vocab_size - 1);
    model.padding_token = token < 0 ? token + model.vocab_size : token;
  }
  model.heads = in.integer("num_attention_heads", defaults.heads, 1, max_width);
  model.key_heads = in.integer("num_key_value_heads", model.heads, 1, max_width);
  if (model.heads % model.key_heads != 0) {
    in.refuse("num_key_value_heads", fmt::format("it must divide num_attention_heads, which is {}", model.heads));
  }
  model.max_positions = in.integer("max_position_embeddings", defaults.max_positions, 1, INT32_MAX);
  model.attention_dropout = in.dropout("attention_dropout", 0);
  return model;
}

int64_t read_rotated_dim(ConfigReader& in, const std::string& key, std::optional<int64_t> fallback) {
  const int64_t dim = in.integer(key, fallback, 2, max_head_dim);
  if (dim % 2 != 0) in.refuse(key, "it must be even, because RoPE turns pairs");
  return dim;
}

DecoderConfig read_rotary_decoder(ConfigReader& in, const Defaults& defaults) {
  DecoderConfig model = read_decoder(in, defaults);
  if (in.has("head_dim") || defaults.head_dim) {
    model.head_dim = read_rotated_dim(in, "head_dim", defaults.head_dim);
  } else {
    model.head_dim = model.width / model.heads;
    if (model.head_dim == 0 || model.head_dim % 2 != 0 || model.head_dim > max_head_dim) {
      in.refuse("num_attention_heads",
                fmt::format("with hidden_size {} that makes head_dim {}, and RoPE needs an even one from 2 to {}",
                            model.width, model.head_dim, max_head_dim));
    }
    in.set("head_dim", model.head_dim);
  }
  model.rope = read_rope(in, model.head_dim, model.max_positions, defaults.rope_theta);
  model.attention_scale = inverse_root(model.head_dim);
  return model;
}

bool has_sliding_window(ConfigReader& in) {
  const bool has_size = !in.is_null("sliding_window");
  return in.flag("use_sliding_window", false) && has_size;
}

DecoderConfig parse_config(std::string_view text) {
  ConfigReader in(parse_json_object(text, "the model config"));
  return read_model(in);
}

std::vector<std::string> config_keys(std::string_view model_type) {
  ConfigReader in(json::object({{"model_type", model_type}}));
  read_model(in);
  return {in.declared().begin(), in.declared().end()};
}

}  // namespace quern::nn::hf

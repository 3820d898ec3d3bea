#include <algorithm>
#include <array>
#include <cmath>

#include <quern/nn/hf/families.h>

namespace quern::nn::hf {
namespace {

using nlohmann::json;

/// In all layers together. Each is three parameters, which every process must keep track of.
constexpr int64_t max_experts = int64_t{1} << 18;

/// For the keys whose null does not mean their default.
void read_null_as(ConfigReader& in, const std::string& key, const json& value) {
  if (in.is_null(key)) in.set(key, value);
}

/// `count_key` is the family's own spelling.
void read_experts(ConfigReader& in, DecoderConfig& model, const std::string& count_key, int64_t count, int64_t k) {
  const auto spellings = std::to_array<std::string>({"num_experts", "num_local_experts", "n_routed_experts"});
  for (const std::string& alias : spellings) {
    if (alias == count_key) continue;
    // Checked under the name that the user wrote, so that an error points at it.
    if (in.has(alias)) in.integer(alias, {}, 1, max_experts / model.layers);
    in.rename(alias, count_key);
  }
  model.experts = in.integer(count_key, count, 1, max_experts / model.layers);
  model.routing.k = in.integer("num_experts_per_tok", k, 1, model.experts);
  model.aux_loss_coef = static_cast<float>(in.number("router_aux_loss_coef", 0.001, 0, 1e6));
  if (model.activation != Activation::silu) in.refuse("hidden_act", "Quern's experts have only silu");
  in.peek("output_router_logits");
}

void choose_sparse_layers(DecoderConfig& model, const auto& is_sparse) {
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    if (is_sparse(layer)) model.sparse_layers.push_back(layer);
  }
  if (model.sparse_layers.empty()) model.experts = 0;
}

std::set<int64_t> read_dense_layers(ConfigReader& in) {
  if (!in.has("mlp_only_layers")) return {};
  const json layers = in.peek("mlp_only_layers");
  if (!layers.is_array() || !std::ranges::all_of(layers, &json::is_number_unsigned)) {
    in.refuse("mlp_only_layers", "it must be a list of layers, counted from 0");
  }
  return layers.get<std::set<int64_t>>();
}

void read_latent_attention(ConfigReader& in, DecoderConfig& model) {
  if (model.key_heads != model.heads) {
    in.refuse("num_key_value_heads",
              fmt::format("in latent attention it must be num_attention_heads, {}", model.heads));
  }
  LatentConfig& latent = model.latent.emplace();
  latent.query_rank = in.is_null("q_lora_rank") ? 0 : in.integer("q_lora_rank", 1536, 1, max_width);
  latent.key_value_rank = in.integer("kv_lora_rank", 512, 1, max_width);
  latent.value_dim = in.integer("v_head_dim", 128, 1, max_head_dim);
  read_null_as(in, "rope_interleave", false);
  latent.interleaved = in.flag("rope_interleave", true);
  latent.rotated_dim = read_rotated_dim(in, "qk_rope_head_dim", 64);
  model.head_dim = latent.rotated_dim + in.integer("qk_nope_head_dim", 128, 1, max_head_dim);
  for (const auto& [derived, value] : {std::pair{"head_dim", latent.rotated_dim}, {"qk_head_dim", model.head_dim}}) {
    if (in.has(derived) && in.peek(derived) != value) {
      in.refuse(derived, fmt::format("qk_rope_head_dim and qk_nope_head_dim make it {}", value));
    }
    in.drop(derived);
  }
  model.rope = read_rope(in, latent.rotated_dim, model.max_positions, Defaults().rope_theta);
  model.attention_scale = static_cast<float>(latent_score_gain(in) / std::sqrt(static_cast<double>(model.head_dim)));
  model.qkv_bias = model.attention_out_bias = in.flag("attention_bias", false);
}

void read_groups(ConfigReader& in, DecoderConfig& model) {
  RoutingConfig& routing = model.routing;
  routing.groups = in.integer("n_group", 8, 1, max_experts);
  const int64_t size = model.experts / routing.groups;
  if (model.experts % routing.groups != 0 || size < 2) {
    in.refuse("n_group", fmt::format("it must divide the {} experts into groups of at least 2", model.experts));
  }
  routing.kept_groups = in.integer("topk_group", 4, 1, routing.groups);
  if (routing.k > routing.kept_groups * size) {
    in.refuse("num_experts_per_tok", fmt::format("topk_group leaves only {} experts", routing.kept_groups * size));
  }
}

}  // namespace

DecoderConfig read_mixtral(ConfigReader& in) {
  DecoderConfig model = read_rotary_decoder(
      in, {.vocab_size = 32000, .mlp_width = 14336, .max_positions = 131072, .norm_eps = 1e-5, .rope_theta = 1e6});
  in.lacks("sliding_window", nullptr, "sliding-window attention");
  in.lacks("router_jitter_noise", 0, "noise on the experts' input");
  read_experts(in, model, "num_local_experts", 8, 2);
  model.expert_width = model.mlp_width;
  choose_sparse_layers(model, [](int64_t /*layer*/) { return true; });
  return model;
}

DecoderConfig read_qwen3_moe(ConfigReader& in) {
  DecoderConfig model = read_rotary_decoder(
      in, {.vocab_size = 151936, .width = 2048, .mlp_width = 6144, .layers = 24, .max_positions = 32768});
  model.qkv_bias = model.attention_out_bias = in.flag("attention_bias", false);
  if (has_sliding_window(in)) in.lacks("use_sliding_window", false, "sliding-window attention");
  in.peek("max_window_layers");

  read_experts(in, model, "num_experts", 128, 8);
  model.expert_width = in.integer("moe_intermediate_size", 768, 1, max_mlp_width);
  model.routing.normalize = in.flag("norm_topk_prob", false);
  const int64_t step = in.integer("decoder_sparse_step", 1, 1, max_layers);
  const std::set<int64_t> dense = read_dense_layers(in);
  choose_sparse_layers(model, [&](int64_t layer) { return (layer + 1) % step == 0 && !dense.contains(layer); });
  return model;
}

DecoderConfig read_deepseek_v3(ConfigReader& in) {
  DecoderConfig model = read_decoder(
      in, {.vocab_size = 129280, .width = 7168, .mlp_width = 18432, .layers = 61, .heads = 128, .max_positions = 4096});
  read_latent_attention(in, model);

  read_experts(in, model, "n_routed_experts", 256, 8);
  read_groups(in, model);
  model.balancing = Balancing::bias;
  model.expert_width = in.integer("moe_intermediate_size", 2048, 1, max_mlp_width);
  read_null_as(in, "n_shared_experts", 0);
  model.shared_experts = in.integer("n_shared_experts", 1, 0, max_mlp_width / model.expert_width);
  read_null_as(in, "norm_topk_prob", false);
  model.routing.normalize = in.flag("norm_topk_prob", true);
  model.routing.scale = static_cast<float>(in.positive("routed_scaling_factor", 2.5));
  const int64_t first = in.integer("first_k_dense_replace", 3, 0, max_layers);
  choose_sparse_layers(model, [&](int64_t layer) { return layer >= first; });

  in.rename("num_mtp_layers", "num_nextn_predict_layers");
  model.prediction_layers = in.integer("num_nextn_predict_layers", 1, 0, max_layers);
  in.lacks("scoring_func", "sigmoid", "other scores for this family");
  in.lacks("topk_method", "noaux_tc", "other way to choose this family's experts");
  in.lacks("moe_layer_freq", 1, "dense layers after this family's leading ones");
  for (const char* inert : {"ep_size", "pretraining_tp"}) in.peek(inert);
  return model;
}

}  // namespace quern::nn::hf

#include <quern/nn/hf/config.h>
#include <quern/nn/models/decoder.h>

#include "models.h"
#include "numerics.h"

namespace quern::testing {

MakeModel decoder(const std::string& model_type, const std::string& keys) {
  const char* sizes = model_type == "gpt2" ? R"("n_embd": 16, "n_layer": 4, "n_head": 2, "n_positions": 8)"
                                           : R"("hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2,
                                                "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 24)";
  const nn::DecoderConfig config =
      nn::hf::parse_config(fmt::format(R"({{"model_type": "{}", "vocab_size": 37, "initializer_range": 0.2, {}{}{}}})",
                                       model_type, sizes, keys.empty() ? "" : ", ", keys));
  return [config] { return std::make_unique<nn::Decoder>(config); };
}

MakeModel mixture(const std::string& keys) {
  return decoder("qwen3_moe", R"("num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
      "norm_topk_prob": true, "router_aux_loss_coef": 0.1, "tie_word_embeddings": true, "attention_dropout": 0.1)" +
                                  (keys.empty() ? "" : ", " + keys));
}

nn::Batch tokens(int64_t step) {
  return {random_ids({samples, 8}, 2 * step, 0, 37), random_ids({samples, 8}, 2 * step + 1, -9, 37)};
}

std::unique_ptr<Scripted> layers(int64_t depth, int64_t width) {
  auto model = std::make_unique<Scripted>();
  const nn::Parameter gain = model->add_parameter("gain", {width}, nn::Init::constant(1));
  model->predict = [gain, row = model->add_list<Layer>("layers", depth, width)](const Tensor& inputs) {
    Tensor x = inputs * gain;
    for (Layer& layer : row) x = layer(x);
    return x / static_cast<double>(row.size());
  };
  return model;
}

nn::Batch points(int64_t step) {
  return {random_values({samples, toy_width}, 2 * step), random_values({samples, toy_width}, 2 * step + 1)};
}

}  // namespace quern::testing

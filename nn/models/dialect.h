#pragma once

#include <quern/nn/layers.h>
#include <quern/nn/models/decoder_config.h>

namespace quern::nn {

/// How a family names and lays out the parts that all decoders have. The names are Hugging Face's.
struct Dialect {
  const char* tokens = "model.embed_tokens";
  const char* positions = nullptr;
  const char* blocks = "model.layers";
  const char* final_norm = "model.norm";
  const char* attention_norm = "input_layernorm";
  const char* attention = "self_attn";
  const char* attention_out = "o_proj";
  const char* mlp_norm = "post_attention_layernorm";
  const char* mlp = "mlp";
  const char* mlp_out = "down_proj.";

  static Dialect of(const DecoderConfig& config);
};

Norm& add_norm(ModuleBase& owner, const std::string& name, const DecoderConfig& config);
LinearSpec input_projection(const DecoderConfig& config, bool bias);
/// One that writes to the residual stream.
LinearSpec output_projection(const DecoderConfig& config, bool bias);
/// residual + dropout(out(x)), in as few kernels as the probability allows.
Tensor project_and_add(Linear& out, const Tensor& x, const Tensor& residual, double dropout_probability);

}  // namespace quern::nn

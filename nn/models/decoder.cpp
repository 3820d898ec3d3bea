#include <quern/nn/models/attention.h>
#include <quern/nn/models/decoder.h>
#include <quern/nn/models/dialect.h>
#include <quern/nn/models/mlp.h>

namespace quern::nn {
namespace {

class Block final : public Module {
 public:
  Block(const DecoderConfig& config, const Dialect& names, const std::shared_ptr<RotaryTable>& rotary)
      : attention_norm_(add_norm(*this, names.attention_norm, config)),
        attention_(add<SelfAttention>(names.attention, config, rotary)),
        mlp_norm_(add_norm(*this, names.mlp_norm, config)),
        mlp_(add<Mlp>("mlp", config, config.mlp_width)) {
    declare_capturable();
  }

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor attended = attention_(attention_norm_(x), x);
    return mlp_(mlp_norm_(attended), attended);
  }

  Module& attention_norm_;
  ResidualModule& attention_;
  Module& mlp_norm_;
  ResidualModule& mlp_;
};

/// Multiplications per token, which is what a link's cost counts.
double matrix_elements(ModuleBase& module) {
  double count = 0;
  for (const Parameter& parameter : module.parameters()) {
    if (parameter.shape().rank() > 1) count += static_cast<double>(parameter.shape().numel());
  }
  return count;
}

}  // namespace

Decoder::Decoder(DecoderConfig config) : config_(std::move(config)) {
  const Dialect names = Dialect::of(config_);
  const Init init = Init::normal(config_.init_std);

  auto& tokens =
      add<Embedding>(names.tokens, config_.vocab_size, config_.width, Init{init.distribution, config_.padding_token});
  auto* positions =
      names.positions ? &add<Embedding>(names.positions, config_.max_positions, config_.width, init) : nullptr;
  const auto embed = [this, &tokens, positions](const Tensor& /*x*/, const Batch& batch) {
    const Tensor& ids = batch.inputs;
    require(ids.rank() == 2, "the decoder takes token ids [batch, seq], not {}", ids);
    require(!positions || ids.size(1) <= config_.max_positions, "{} is longer than the model's {} positions", ids,
            config_.max_positions);
    const Tensor x = positions ? tokens(ids) + (*positions)(arange(ids.size(1), ids.device())) : tokens(ids);
    return dropout(x, config_.embedding_dropout);
  };
  add_link({embed, positions ? std::vector<ModuleBase*>{&tokens, positions} : std::vector<ModuleBase*>{&tokens}, 0});

  const auto rotary = positions ? nullptr : std::make_shared<RotaryTable>(config_.rope);
  for (Block& block : add_list<Block>(names.blocks, config_.layers, config_, names, rotary)) {
    add_link(
        {[&block](const Tensor& x, const Batch& /*batch*/) { return block(x); }, {&block}, matrix_elements(block)});
  }

  Module& norm = add_norm(*this, names.final_norm, config_);
  auto& head = config_.tie_embeddings ? add<LanguageHead>("lm_head", tokens)
                                      : add<LanguageHead>("lm_head", config_.vocab_size, config_.width, init);
  add_link({[&norm, &head](const Tensor& x, const Batch& batch) { return head(norm(x), batch.targets); },
            {&norm, &head},
            matrix_elements(head)});
  declare_capturable();
}

double Decoder::flops_per_token(int64_t seq_len) const {
  auto multiplications = static_cast<double>(config_.layers * config_.heads * config_.head_dim * seq_len);
  for (const Link& link : links()) multiplications += link.cost;
  return 6 * multiplications;
}

}  // namespace quern::nn

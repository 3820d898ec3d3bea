#include <algorithm>

#include <quern/nn/models/attention.h>
#include <quern/nn/models/decoder.h>
#include <quern/nn/models/dialect.h>
#include <quern/nn/models/latent_attention.h>
#include <quern/nn/models/mixture.h>

namespace quern::nn {
namespace {

ResidualModule& add_attention(ModuleBase& block, const char* name, const DecoderConfig& config,
                              const std::shared_ptr<RotaryTable>& rotary) {
  if (config.latent) return block.add<LatentAttention>(name, config, *config.latent, rotary);
  return block.add<SelfAttention>(name, config, rotary);
}

ResidualModule& add_mlp(ModuleBase& block, const char* name, const DecoderConfig& config, int64_t layer) {
  if (std::ranges::binary_search(config.sparse_layers, layer)) return block.add<Mixture>(name, config);
  return block.add<Mlp>(name, config, config.mlp_width);
}

class Block final : public Module {
 public:
  Block(const DecoderConfig& config, const Dialect& names, int64_t layer, const std::shared_ptr<RotaryTable>& rotary)
      : attention_norm_(add_norm(*this, names.attention_norm, config)),
        attention_(add_attention(*this, names.attention, config, rotary)),
        mlp_norm_(add_norm(*this, names.mlp_norm, config)),
        mlp_(add_mlp(*this, names.mlp, config, layer)) {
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

/// For each token, which is what a link's cost counts. A token meets only the experts that it chooses.
double multiplications_in(ModuleBase& link, const DecoderConfig& config) {
  double count = 0;
  for (const ModuleBase* module : link.modules()) {
    int64_t elements = 0;
    for (const auto& [name, parameter] : module->own_parameters()) {
      if (parameter.shape().rank() > 1) elements += parameter.shape().numel();
    }
    if (const auto* experts = dynamic_cast<const Experts*>(module))
      elements = elements / experts->count() * config.routing.k;
    count += static_cast<double>(elements);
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
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    auto& block = add<Block>(fmt::format("{}.{}", names.blocks, layer), config_, names, layer, rotary);
    add_link({[&block](const Tensor& x, const Batch& /*batch*/) { return block(x); },
              {&block},
              multiplications_in(block, config_)});
  }

  Module& norm = add_norm(*this, names.final_norm, config_);
  auto& head = config_.tie_embeddings ? add<LanguageHead>("lm_head", tokens)
                                      : add<LanguageHead>("lm_head", config_.vocab_size, config_.width, init);
  add_link({[&norm, &head](const Tensor& x, const Batch& batch) { return head(norm(x), batch.targets); },
            {&norm, &head},
            multiplications_in(head, config_)});
  declare_capturable();
}

double Decoder::flops_per_token(int64_t seq_len) const {
  const int64_t value_dim = config_.latent ? config_.latent->value_dim : config_.head_dim;
  double multiplications =
      static_cast<double>(config_.layers * config_.heads * (config_.head_dim + value_dim) * seq_len) / 2;
  for (const Link& link : links()) multiplications += link.cost;
  return 6 * multiplications;
}

}  // namespace quern::nn

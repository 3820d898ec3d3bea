#include <algorithm>

#include <quern/nn/models/attention.h>
#include <quern/nn/models/decoder.h>
#include <quern/nn/models/dialect.h>
#include <quern/nn/models/kv_cache.h>
#include <quern/nn/models/latent_attention.h>
#include <quern/nn/models/mixture.h>

namespace quern::nn {
namespace {

Sublayer& add_attention(ModuleBase& block, const char* name, const DecoderConfig& config,
                        const std::shared_ptr<RotaryTable>& rotary) {
  if (config.latent) return block.add<LatentAttention>(name, config, *config.latent, rotary);
  return block.add<SelfAttention>(name, config, rotary);
}

Sublayer& add_mlp(ModuleBase& block, const char* name, const DecoderConfig& config, int64_t layer) {
  if (std::ranges::binary_search(config.sparse_layers, layer)) return block.add<Mixture>(name, config);
  return block.add<Mlp>(name, config, config.mlp_width);
}

/// A sublayer with weights of its own multiplies its input by the first.
void feed(Norm& norm, const Sublayer& sublayer) {
  if (const auto own = sublayer.own_parameters(); !own.empty()) norm.feed(own.front().second);
}

class Block final : public ModuleOf<Tensor(const Tensor& x, const Context& context)> {
 public:
  Block(const DecoderConfig& config, const Dialect& names, int64_t layer, const std::shared_ptr<RotaryTable>& rotary)
      : attention_norm_(add_norm(*this, names.attention_norm, config)),
        attention_(add_attention(*this, names.attention, config, rotary)),
        mlp_norm_(add_norm(*this, names.mlp_norm, config)),
        mlp_(add_mlp(*this, names.mlp, config, layer)) {
    feed(attention_norm_, attention_);
    feed(mlp_norm_, mlp_);
    declare_capturable();
  }

 private:
  Tensor forward(const Tensor& x, const Context& context) override {
    const Tensor attended = attention_(attention_norm_(x), x, context);
    return mlp_(mlp_norm_(attended), attended, context);
  }

  Norm& attention_norm_;
  Sublayer& attention_;
  Norm& mlp_norm_;
  Sublayer& mlp_;
};

/// For each token, which is what a link's cost counts. A token meets only the experts that it chooses.
double multiplications_in(ModuleBase& link, const DecoderConfig& config, bool trained_only = false) {
  double count = 0;
  for (const ModuleBase* module : link.modules()) {
    int64_t elements = 0;
    for (const auto& [name, parameter] : module->own_parameters()) {
      if (parameter.shape().rank() > 1 && (parameter.trainable() || !trained_only))
        elements += parameter.shape().numel();
    }
    if (const auto* experts = dynamic_cast<const Experts*>(module))
      elements = elements / experts->count() * config.routing.k;
    count += static_cast<double>(elements);
  }
  return count;
}

void check_batch(const Batch& batch) {
  const auto& [ids, targets, positions, stage, cache] = batch;
  require(ids.rank() == 2, "the decoder takes token ids [batch, seq], not {}", ids);
  require(!positions || (positions.dtype() == DType::i32 && positions.shape() == ids.shape()),
          "the positions of {} must be i32 and have their shape, not {}", ids, positions);
  require(cache == nullptr || (!positions && !targets), "a batch with a KvCache can have no positions and no targets");
}

/// The rows of a table of `limit` learned positions that the batch's tokens take.
Tensor learned_rows(const Batch& batch, int64_t limit) {
  const int64_t past = batch.cache != nullptr ? batch.cache->length() : 0;
  const int64_t end = past + batch.inputs.size(1);
  require(end <= limit, "a sequence of {} tokens is longer than the model's {} positions", end, limit);
  if (batch.positions) return Context{batch.positions}.table_rows();
  return slice(arange(end, batch.inputs.device()), 0, past, end);
}

}  // namespace

Decoder::Decoder(DecoderConfig config) : config_(std::move(config)) {
  require(config_.attention_scale > 0 && config_.norm_eps > 0,
          "Decoder: attention_scale is {} and norm_eps {}, but both must be above 0", config_.attention_scale,
          config_.norm_eps);
  const Dialect names = Dialect::of(config_);
  const Init init = Init::normal(config_.init_std);

  auto& tokens =
      add<Embedding>(names.tokens, config_.vocab_size, config_.width, Init{init.distribution, config_.padding_token});
  auto* positions =
      names.positions ? &add<Embedding>(names.positions, config_.max_positions, config_.width, init) : nullptr;
  const auto embed = [this, &tokens, positions](const Tensor& /*x*/, const Batch& batch) {
    check_batch(batch);
    Tensor x = tokens(batch.inputs);
    if (positions) x = x + (*positions)(learned_rows(batch, config_.max_positions));
    return dropout(x, config_.embedding_dropout);
  };
  add_link({embed, positions ? std::vector<ModuleBase*>{&tokens, positions} : std::vector<ModuleBase*>{&tokens}, 0});

  const auto rotary = positions ? nullptr : std::make_shared<RotaryTable>(config_.rope);
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    auto& block = add<Block>(fmt::format("{}.{}", names.blocks, layer), config_, names, layer, rotary);
    add_link({[&block](const Tensor& x, const Batch& batch) { return block(x, {batch.positions, batch.cache}); },
              {&block},
              multiplications_in(block, config_)});
  }

  Module& norm = add_norm(*this, names.final_norm, config_);
  auto& head = config_.tie_embeddings ? add<LanguageHead>("lm_head", tokens)
                                      : add<LanguageHead>("lm_head", config_.vocab_size, config_.width, init);
  const auto predict = [&norm, &head](const Tensor& x, const Batch& batch) {
    if (batch.cache == nullptr) return head(norm(x), batch.targets);
    batch.cache->advance(x.size(1));
    return head(norm(slice(x, 1, x.size(1) - 1, x.size(1))), {});
  };
  add_link({predict, {&norm, &head}, multiplications_in(head, config_)});
  declare_capturable();
}

double Decoder::flops_per_token(int64_t seq_len) const {
  const int64_t value_dim = config_.latent ? config_.latent->value_dim : config_.head_dim;
  double flops = 3 * static_cast<double>(config_.layers * config_.heads * (config_.head_dim + value_dim) * seq_len);
  // The first link only looks up. A frozen weight has no product for its gradient.
  for (const Link& link : std::span(links()).subspan(1)) {
    for (ModuleBase* module : link.modules)
      flops += 4 * multiplications_in(*module, config_) + 2 * multiplications_in(*module, config_, true);
  }
  return flops;
}

}  // namespace quern::nn

// The one table of keys that cannot go together.
#include <algorithm>

#include <fmt/ranges.h>

#include <quern/nn/hf/weights.h>
#include <quern/trainers/config/config.h>
#include <quern/trainers/config/keys.h>
#include <quern/trainers/data/files.h>

namespace quern::trainers {
namespace {

struct Refusal {
  bool applies;
  std::vector<std::string> keys;
  std::string reason;
};

std::vector<Refusal> refusals(const Config& config, const Job& job) {
  const DataConfig& data = config.data;
  const TrainingConfig& training = config.training;
  const SchedulerConfig& scheduler = config.lr_scheduler;
  const nn::DecoderConfig& decoder = config.model.decoder;

  const int64_t lengths = std::ranges::count(
      std::vector{training.steps.has_value(), training.epochs.has_value(), training.tokens.has_value()}, true);
  const auto steps = job.steps ? job.steps : training.steps;
  const std::string length = training.epochs   ? "training.epochs"
                             : training.tokens ? "training.tokens"
                                               : "training.steps";
  const bool wsd = scheduler.type == Schedule::Type::wsd;
  const bool untokenized = !data.tokenizer && has_text(data);
  const auto half_weighted = [](const std::vector<DataEntry>& entries) {
    const auto is_weighted = [](const DataEntry& entry) { return entry.weight.has_value(); };
    return std::ranges::any_of(entries, is_weighted) && !std::ranges::all_of(entries, is_weighted);
  };
  const ParallelismConfig& layout = config.parallelism;
  const int64_t ranks = job.world_size.value_or(0);
  const bool has_model = decoder.layers > 0;
  const bool needs_family = config.model.from_pretrained || config.checkpoint.export_hf || config.run.sample_tokens > 0;

  return {
      {config.model.registered && needs_family,
       {"model.model_type", "model.from_pretrained", "checkpoint.export_hf", "run.sample_tokens"},
       "a registered model cannot be loaded from or exported to Hugging Face, nor sampled from"},
      {config.model.registered && (config.model.balancing || config.model.z_loss_coef > 0),
       {"model.model_type", "model.balancing", "model.z_loss_coef"},
       "a registered model sets up its own routers, so these keys would do nothing; remove them"},
      {has_model && decoder.experts == 0 && config.model.z_loss_coef > 0,
       {"model.z_loss_coef", "model.model_type"},
       "that loss is the routers', and this model has none; remove the key"},
      {config.model.from_pretrained && config.model.config,
       {"model.from_pretrained", "model.config"},
       "a pretrained folder has its own config.json, so give only one"},
      {decoder.max_positions > 0 && decoder.rope.frequencies.empty() && data.seq_len > decoder.max_positions,
       {"data.seq_len", "model.n_positions"},
       fmt::format("the model has learned only {} positions, so a sample cannot be longer", decoder.max_positions)},
      {data.train.empty(), {"data.train"}, "give at least one file"},
      {half_weighted(data.train), {"data.train"}, "give every entry a weight, or none"},
      {half_weighted(data.validation), {"data.validation"}, "give every entry a weight, or none"},
      {data.prompt_field == data.response_field, {"data.prompt_field", "data.response_field"}, "they must differ"},
      {!data.validation.empty() && data.validation_fraction > 0,
       {"data.validation", "data.validation_fraction"},
       "validate on files of their own or on the tail of the training data, not on both"},
      {untokenized && config.model.from_pretrained && has_model,
       {"model.from_pretrained", "data.train", "data.validation", "data.tokenizer"},
       "text needs the model's own tokenizer, but its folder has no tokenizer.json; give that file as data.tokenizer, "
       "or set data.tokenizer: bytes if the model reads bytes"},
      {untokenized && !config.model.from_pretrained,
       {"data.train", "data.validation", "data.tokenizer"},
       "text would be mixed with the tokens of an unknown tokenizer; give its tokenizer.json as data.tokenizer, or "
       "bytes if those tokens are bytes too"},
      {config.run.sample_tokens > 0 && !(data.tokenizer && data.tokenizer->is_bytes()),
       {"run.sample_tokens", "data.tokenizer"},
       "a sample can only be printed where the tokens are bytes; set run.sample_tokens: 0"},
      {lengths != 1, {"training.steps", "training.epochs", "training.tokens"}, "give exactly one of the three"},
      {wsd && !scheduler.decay_steps,
       {"lr_scheduler.type", "lr_scheduler.decay_steps"},
       "wsd needs to know for how many steps it decays"},
      {!wsd && scheduler.decay_steps,
       {"lr_scheduler.type", "lr_scheduler.decay_steps"},
       "only wsd has decay_steps; remove the key or set it to null"},
      {scheduler.type != Schedule::Type::constant && scheduler.min_lr > config.optimizer.lr,
       {"lr_scheduler.min_lr", "optimizer.lr"},
       "the rate cannot decay to more than its peak"},
      {steps && scheduler.warmup_steps > *steps,
       {"lr_scheduler.warmup_steps", length},
       fmt::format("the warm-up is longer than the run's {} steps", steps.value_or(0))},
      {steps && scheduler.warmup_steps + scheduler.decay_steps.value_or(0) > *steps,
       {"lr_scheduler.warmup_steps", "lr_scheduler.decay_steps", length},
       fmt::format("the warm-up and the decay do not fit into the run's {} steps", steps.value_or(0))},
      {config.checkpoint.export_hf && !nn::hf::can_export(decoder),
       {"checkpoint.export_hf", "model.balancing", "model.model_type"},
       "in transformers only deepseek_v3 has the routers' bias, so the export would route differently; balance by aux, "
       "or do not export"},
      {config.checkpoint.export_adapter && !(config.model.lora && config.model.from_pretrained),
       {"checkpoint.export_adapter", "model.lora", "model.from_pretrained"},
       "an adapter is what LoRA adds to a pretrained model, so it needs both"},
      {has_model && layout.ep > 1 && decoder.experts == 0,
       {"parallelism.ep", "model.model_type"},
       "this model has no experts to spread; set parallelism.ep: 1"},
      {decoder.experts % layout.ep != 0,
       {"parallelism.ep"},
       fmt::format("it must divide the model's {} experts", decoder.experts)},
      {has_model && layout.pp > 1 && layout.pp * layout.virtual_stages > decoder.layers,
       {"parallelism.pp", "parallelism.virtual_stages", "model.num_hidden_layers"},
       fmt::format("that makes more stages than the model's {} layers", decoder.layers)},
      {ranks % (layout.pp * layout.dp_replicate) != 0 || ranks / (layout.pp * layout.dp_replicate) % layout.ep != 0,
       {"parallelism.pp", "parallelism.dp_replicate", "parallelism.ep"},
       fmt::format("their product must divide the number of ranks, which is {}", ranks)},
      {ranks >= layout.pp && training.global_batch_size % (ranks / layout.pp) != 0,
       {"training.global_batch_size"},
       fmt::format("it must be a multiple of the number of ranks{}, which is {}", layout.pp > 1 ? " in a stage" : "",
                   ranks / layout.pp)},
  };
}

[[noreturn]] void refuse(const Config& config, const std::vector<Key>& keys, const Refusal& refusal) {
  std::vector<std::string> parts;
  for (const std::string& path : refusal.keys) {
    const auto key = std::ranges::find(keys, path, &Key::path);
    const auto origin = config.origins.find(path);
    parts.push_back(path + (key == keys.end() ? "" : " is " + key->write().value_or("unset")) +
                    (origin == config.origins.end() ? "" : " (" + origin->second + ")"));
  }
  reject("{}: {}", fmt::join(parts, ", "), refusal.reason);
}

}  // namespace

void check_combinations(const Config& config, const Job& job) {
  Config copy = config;
  const std::vector<Key> keys = keys_of(copy);
  std::vector<Refusal> table = refusals(config, job);
  for (const Key& key : keys) {
    table.push_back({config.origins.contains(key.path) && !key.applies_to(config),
                     {key.path, "optimizer.type"},
                     "that optimizer has no such key; remove it or set it to null"});
  }
  for (const Refusal& refusal : table) {
    if (refusal.applies) refuse(config, keys, refusal);
  }
}

}  // namespace quern::trainers

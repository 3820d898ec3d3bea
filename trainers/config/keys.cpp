// The one place where keys are declared. The parser, the help, the reference and the resolved config come from here.
#include <type_traits>

#include <quern/trainers/config/keys.h>
#include <quern/trainers/config/lora_type.h>
#include <quern/trainers/config/types.h>

namespace quern::trainers {
namespace {

using dist::GraphMode;
using types::Choice;
using types::Count;
using types::Duration;
using types::Flag;
using types::Limit;
using types::List;
using types::Path;
using types::Real;
using types::Separator;
using types::Text;

constexpr std::string_view required = Key::required;
constexpr std::string_view unset = Key::unset;

/// `field` has the type's own Type, or is an optional of it.
template <class Field, class KeyType>
Key key(const char* path, Field& field, const KeyType& type, std::string_view fallback, const char* help,
        std::optional<OptimizerType> optimizer = std::nullopt) {
  const auto read = [&field, type](const Value& value) {
    const auto parsed = type.read(value);
    if (parsed) field = typename KeyType::Type(*parsed);
    return parsed.has_value();
  };
  const auto write = [&field, type]() -> std::optional<std::string> {
    if constexpr (std::is_same_v<Field, typename KeyType::Type>) {
      return type.write(field);
    } else {
      return field ? std::optional(type.write(*field)) : std::nullopt;
    }
  };
  return {path, std::string(fallback), type.expects(), help, optimizer, read, write};
}

std::vector<Key> run_keys(RunConfig& run) {
  const Choice<std::optional<Device>> device{{"auto", std::nullopt}, {"cpu", Device::cpu}, {"cuda", Device::cuda}};
  return {
      key("run.dir", run.dir, Path{{"a folder"}}, unset, "Where the run writes; runs/NAME for a config NAME.yaml."),
      key("run.cache_dir", run.cache_dir, Path{{"a folder"}}, unset,
          "Where tokenized text is kept; quern in $XDG_CACHE_HOME, or else ~/.cache/quern."),
      key("run.allow_changes", run.allow_changes, Flag{}, "false",
          "Resumes even if the model's keys, data, seed, global batch, optimizer or schedule have changed."),
      key("run.allow_edited_data", run.allow_edited_data, Flag{}, "false",
          "Resumes even if data files were edited, or a glob now finds other files."),
      key("run.seed", run.seed, Count{0, 1'000'000'000'000'000'000}, "1337",
          "Decides the first weights, dropout and the order of the data."),
      key("run.device", run.device, device, "auto", "Where to train; auto takes the GPU if there is one."),
      key("run.deterministic", run.deterministic, Flag{}, "false",
          "The same bits on every GPU run, at some cost in speed. The CPU always gives them."),
      key("run.sample_tokens", run.sample_tokens, Count{0}, "0",
          "How many bytes of text the model writes at the end, as a sample."),
  };
}

std::vector<Key> model_keys(ModelConfig& model) {
  using enum nn::Balancing;
  const Choice<std::optional<nn::Balancing>> balancing{
      {"auto", std::nullopt}, {"aux", aux}, {"bias", bias}, {"none", none}};
  return {
      key("model.from_pretrained", model.from_pretrained, Path{{"a folder"}}, unset,
          "A Hugging Face model whose config and weights the run starts from."),
      key("model.config", model.config, Path{{"a file"}}, unset, "A Hugging Face config.json, for random weights."),
      key("model.freeze", model.freeze, List<Text>{{"a glob"}}, "[]", "Names of parameters that are not trained."),
      key("model.lora", model.lora, types::Lora{}, unset,
          "Trains only low-rank adapters; by default with r 8 and alpha r, on attention's queries and values."),
      key("model.balancing", model.balancing, balancing, "auto",
          "How experts are kept evenly loaded; auto is bias for deepseek_v3, else aux times router_aux_loss_coef."),
      key("model.bias_update_rate", model.bias_update_rate, Real{}, "1e-3", "How far a router's bias moves in a step."),
      key("model.z_loss_coef", model.z_loss_coef, Real{}, "0", "Weighs a loss that keeps the routers' logits small."),
  };
}

std::vector<Key> data_keys(DataConfig& data) {
  const List<types::WeightedPath> files;
  const Choice<ChatFormat> chat_format{{"auto", ChatFormat::automatic},
                                       {"chatml", ChatFormat::chatml},
                                       {"llama3", ChatFormat::llama3},
                                       {"mistral", ChatFormat::mistral},
                                       {"plain", ChatFormat::plain}};
  const Choice<Overlong> overlong{
      {"error", Overlong::error}, {"truncate", Overlong::truncate}, {"drop", Overlong::drop}};
  return {
      key("data.train", data.train, files, required,
          "Text, .jsonl records or .bin token files. A weight is a share of the samples."),
      key("data.validation", data.validation, files, "[]", "The files for the validation loss."),
      key("data.validation_fraction", data.validation_fraction, Real{.below_one = true}, "0",
          "Holds out this tail of the training data for validation instead."),
      key("data.tokenizer", data.tokenizer_path, Path{{"bytes, or a tokenizer.json"}}, unset,
          "How text becomes tokens. A pretrained model has its own, and a new one that trains on text gets bytes."),
      key("data.token_dtype", data.token_dtype,
          Choice<TokenType>{{"uint16", TokenType::uint16}, {"uint32", TokenType::uint32}}, unset,
          "The type of the tokens in a .bin file with no header; a wrong guess could not be seen."),
      key("data.format", data.format, Choice<DataFormat>{{"auto", DataFormat::automatic}, {"text", DataFormat::text}},
          "auto", "How files are read; text reads them as running text whatever their names."),
      key("data.prompt_field", data.prompt_field, Text{"a name"}, "prompt",
          "The field of a record that is not scored."),
      key("data.response_field", data.response_field, Text{"a name"}, "response", "The field that is scored."),
      key("data.separator", data.separator, Separator{}, R"("\n")", "Stands between prompt and response."),
      key("data.chat_format", data.chat_format, chat_format, "auto",
          "How messages become text; auto runs the model's own template, and never guesses."),
      key("data.overlong", data.overlong, overlong, "error", "What becomes of a record that is longer than seq_len."),
      key("data.seq_len", data.seq_len, Count{}, required, "Tokens in one sample."),
      key("data.shuffle", data.shuffle, Flag{}, "true", "Moves the cuts and permutes the samples in every epoch."),
      key("data.document_mask", data.document_mask, types::Switch{}, "auto",
          "Keeps attention within each document; auto is on for packed records and off for running text."),
  };
}

Choice<std::optional<DType>> float_types() {
  return {{"auto", std::nullopt}, {"fp32", DType::f32}, {"bf16", DType::bf16}};
}

std::vector<Key> training_keys(TrainingConfig& training) {
  auto precision = float_types();
  precision.options.emplace_back("fp8", DType::e4m3);
  const Choice<GraphMode> graph_mode{{"auto", GraphMode::automatic},
                                     {"step", GraphMode::step},
                                     {"layer", GraphMode::layer},
                                     {"none", GraphMode::none}};
  return {
      key("training.steps", training.steps, Count{}, unset, "The length of the run. Give this, epochs or tokens."),
      key("training.epochs", training.epochs, Real{.positive = true}, unset,
          "The length in passes over the data, rounded up to a whole step."),
      key("training.tokens", training.tokens, Count{1, 1'000'000'000'000'000}, unset,
          "The length in tokens, rounded up to a whole step."),
      key("training.global_batch_size", training.global_batch_size, Count{}, required,
          "Samples in one step, over all ranks."),
      key("training.micro_batch_size", training.micro_batch_size, Count{}, unset,
          "The most samples that a rank runs at once; without it, the rank's whole share of the step."),
      key("training.precision", training.precision, precision, "auto",
          "The type to compute in; auto is bf16 on a GPU and fp32 on the CPU. fp8 is bf16 with the weights' products "
          "in FP8. Master weights are fp32."),
      key("training.fp8_exclude", training.fp8_exclude, List<Text>{{"a glob"}}, "[]",
          "Names of weights that stay in bf16 under fp8, such as lm_head.weight."),
      key("training.max_grad_norm", training.max_grad_norm, Real{}, "1.0",
          "Gradients are clipped to this norm; 0 for no clipping."),
      key("training.recompute", training.recompute,
          Choice<Recompute>{{"none", Recompute::none}, {"selective", Recompute::selective}, {"full", Recompute::full}},
          "none",
          "Saves memory by running part of forward again in backward: each feed-forward layer's first product, or each "
          "whole block."),
      key("training.cuda_graph", training.cuda_graph, graph_mode, "auto",
          "Replays the step as one graph, or as one per block; auto takes the fastest that is safe."),
      key("training.time_limit", training.time_limit, Duration{}, unset,
          "The job saves and stops this long after its start."),
  };
}

std::vector<Key> optimizer_keys(OptimizerConfig& optimizer) {
  using enum OptimizerType;
  return {
      key("optimizer.type", optimizer.type, Choice<OptimizerType>{{"adamw", adamw}, {"sgd", sgd}}, "adamw",
          "The update rule."),
      key("optimizer.lr", optimizer.lr, Real{}, required, "The peak learning rate."),
      key("optimizer.betas", optimizer.betas, List<Real>{{.below_one = true}, 2}, "[0.9, 0.95]",
          "How slowly AdamW's two moments forget.", adamw),
      key("optimizer.eps", optimizer.eps, Real{.positive = true}, "1e-8", "Added to AdamW's denominator.", adamw),
      key("optimizer.compact", optimizer.compact, Flag{}, "false",
          "Keeps AdamW's two moments in bf16, rounded stochastically, which halves their memory.", adamw),
      key("optimizer.weight_decay", optimizer.weight_decay, Real{}, "0.1", "Applies to matrices, not to vectors."),
      key("optimizer.momentum", optimizer.momentum, Real{.below_one = true}, "0", "SGD's momentum.", sgd),
  };
}

std::vector<Key> scheduler_keys(SchedulerConfig& scheduler) {
  using enum Schedule::Type;
  const Choice<Schedule::Type> type{{"cosine", cosine}, {"constant", constant}, {"linear", linear}, {"wsd", wsd}};
  return {
      key("lr_scheduler.type", scheduler.type, type, "cosine",
          "How the rate falls after the warm-up; wsd holds the peak and then falls linearly."),
      key("lr_scheduler.warmup_steps", scheduler.warmup_steps, Count{0}, "0",
          "Step n of these W steps uses n/W of the peak rate."),
      key("lr_scheduler.decay_steps", scheduler.decay_steps, Count{}, unset, "The last steps, in which wsd falls."),
      key("lr_scheduler.min_lr", scheduler.min_lr, Real{}, "0", "The rate that the decay heads for."),
  };
}

std::vector<Key> parallelism_keys(ParallelismConfig& parallelism) {
  using enum dist::Strategy;
  const Choice<dist::Strategy> sharding{{"no_shard", no_shard},
                                        {"optim", optim},
                                        {"optim_grads", optim_grads},
                                        {"optim_grads_params", optim_grads_params}};
  return {
      key("parallelism.sharding", parallelism.sharding, sharding, "optim_grads_params",
          "What the ranks split among them: optimizer state, gradients, parameters."),
      key("parallelism.dp_replicate", parallelism.dp_replicate, Count{}, "1",
          "Groups of ranks that each hold a whole copy of the shards."),
      key("parallelism.pp", parallelism.pp, Count{}, "1", "Pipeline stages."),
      key("parallelism.virtual_stages", parallelism.virtual_stages, Count{}, "1",
          "Chunks of the model on each stage; above 1, and with several stages, 1F1B is interleaved."),
      key("parallelism.ep", parallelism.ep, Count{}, "1", "Ranks of a shard group over which the experts are spread."),
      key("parallelism.overlap", parallelism.overlap, Flag{}, "true",
          "With ep above 1, hides each microbatch's all-to-all under another's work (combined 1F1B)."),
  };
}

std::vector<Key> output_keys(Config& config) {
  return {
      key("checkpoint.interval", config.checkpoint.interval, Count{}, "1000",
          "Steps between saves. The last step is always saved."),
      key("checkpoint.every", config.checkpoint.every, Duration{}, "30m", "The longest time between saves."),
      key("checkpoint.keep_last", config.checkpoint.keep_last, Count{}, "3", "How many of the newest saves are kept."),
      key("checkpoint.keep_best", config.checkpoint.keep_best, Flag{}, "true",
          "Also saves and keeps the step with the lowest validation loss."),
      key("checkpoint.export_hf", config.checkpoint.export_hf, Flag{}, "false",
          "Writes the trained model to hf/ in run.dir, for transformers."),
      key("checkpoint.export_adapter", config.checkpoint.export_adapter, Flag{}, "false",
          "Writes LoRA's adapters alone to adapter/ in run.dir, for PEFT. In hf/ they are merged into the weights."),
      key("checkpoint.export_dtype", config.checkpoint.export_dtype, float_types(), "auto",
          "The type of the exported model; auto is bf16 if the maths and any pretrained weights are, else fp32."),
      key("eval.interval", config.eval.interval, Count{}, "500", "Steps between evaluations."),
      key("eval.batches", config.eval.batches, Limit{}, "all", "The most global batches in one evaluation."),
      key("logging.interval", config.logging.interval, Count{}, "10", "Steps between lines of metrics."),
      key("logging.tensorboard", config.logging.tensorboard, Flag{}, "true",
          "Also writes the metrics as TensorBoard events, in run.dir/tensorboard."),
      key("logging.trace_steps", config.logging.trace_steps, List<Count>{}, "[]",
          "Steps of which a Perfetto timeline is written."),
      key("debug.stress", config.debug.stress, Flag{}, "false",
          "Delays streams at random and fills unused memory with NaN, to expose races."),
      key("debug.timeout", config.debug.timeout, Duration{}, "10m",
          "A job whose ranks wait for each other in vain is ended within this time."),
  };
}

}  // namespace

std::vector<Key> keys_of(Config& config) {
  std::vector<Key> keys;
  for (const auto& group :
       {run_keys(config.run), model_keys(config.model), data_keys(config.data), training_keys(config.training),
        optimizer_keys(config.optimizer), scheduler_keys(config.lr_scheduler), parallelism_keys(config.parallelism),
        output_keys(config)}) {
    keys.append_range(group);
  }
  return keys;
}

}  // namespace quern::trainers

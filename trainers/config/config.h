// What a run is told. The defaults, ranges and meanings of the keys are in keys.cpp.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <quern/core/device.h>
#include <quern/core/dtype.h>
#include <quern/core/schedule.h>
#include <quern/dist/modes.h>
#include <quern/nn/lora/options.h>
#include <quern/nn/model.h>
#include <quern/nn/models/decoder_config.h>
#include <quern/trainers/tokenizer/chat.h>
#include <quern/trainers/tokenizer/tokenizer.h>

namespace quern::trainers {

enum class TokenType : uint8_t { uint16, uint32 };
enum class DataFormat : uint8_t { automatic, text };
enum class Overlong : uint8_t { error, truncate, drop };
enum class Recompute : uint8_t { none, selective, full };
enum class OptimizerType : uint8_t { adamw, sgd };

using Seconds = std::chrono::duration<double>;

struct RunConfig {
  std::filesystem::path dir;
  std::optional<std::filesystem::path> cache_dir;
  bool allow_changes{};
  bool allow_edited_data{};
  int64_t seed{};
  std::optional<Device> device;  ///< empty for auto
  bool deterministic{};
  int64_t sample_tokens{};
};

struct ModelConfig {
  std::optional<std::filesystem::path> from_pretrained;
  std::optional<std::filesystem::path> config;
  std::vector<std::string> freeze;
  std::optional<nn::LoraOptions> lora;
  std::optional<nn::Balancing> balancing;  ///< empty for auto
  double bias_update_rate{};
  double z_loss_coef{};
  std::map<std::string, std::string> inline_keys;  ///< Hugging Face's keys, each with its value as JSON
  nn::DecoderConfig decoder;                       ///< what all of the above comes to
  /// Makes a registered model, for which `decoder` has only its `json` and `vocab_size`.
  std::function<std::unique_ptr<nn::Chain>()> registered;
};

struct DataEntry {
  std::filesystem::path path;  ///< or a glob
  std::optional<double> weight;
};

struct DataConfig {
  std::vector<DataEntry> train;
  std::vector<DataEntry> validation;
  double validation_fraction{};
  std::optional<std::filesystem::path> tokenizer_path;  ///< or "bytes"
  std::optional<Tokenizer> tokenizer;                   ///< empty where the files hold the tokens of an unknown one
  std::optional<TokenType> token_dtype;
  DataFormat format{};
  std::string prompt_field;
  std::string response_field;
  std::string separator;
  ChatFormat chat_format{};
  Overlong overlong{};
  int64_t seq_len{};
  bool shuffle{};
  std::optional<bool> document_mask;  ///< empty for auto
};

struct TrainingConfig {
  // Exactly one of these three is set. Dataset::steps is what it comes to.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<int64_t> tokens;

  int64_t global_batch_size{};
  std::optional<int64_t> micro_batch_size;  ///< an upper bound; empty for a rank's whole share
  std::optional<DType> precision;           ///< empty for auto; e4m3 stands for fp8
  std::vector<std::string> fp8_exclude;
  double max_grad_norm{};
  Recompute recompute{};
  dist::GraphMode cuda_graph{};
  std::optional<Seconds> time_limit;
};

struct OptimizerConfig {
  OptimizerType type{};
  double lr{};
  std::vector<double> betas;  ///< two of them
  double eps{};
  double weight_decay{};
  double momentum{};
  bool compact{};
};

struct SchedulerConfig {
  Schedule::Type type{};
  int64_t warmup_steps{};
  std::optional<int64_t> decay_steps;
  double min_lr{};

  Schedule over(int64_t steps) const {
    return {type, warmup_steps, steps, decay_steps.value_or(0), static_cast<float>(min_lr)};
  }
};

struct ParallelismConfig {
  dist::Strategy sharding{};
  int64_t dp_replicate{};
  int64_t pp{};
  int64_t virtual_stages{};
  int64_t ep{};
  bool overlap{};
};

struct CheckpointConfig {
  int64_t interval{};
  Seconds every{};
  int64_t keep_last{};
  bool keep_best{};
  bool export_hf{};
  bool export_adapter{};
  std::optional<DType> export_dtype;  ///< empty for auto
};

struct EvalConfig {
  int64_t interval{};
  std::optional<int64_t> batches;  ///< empty for all
};

struct LoggingConfig {
  int64_t interval{};
  bool tensorboard{};
  std::vector<int64_t> trace_steps;
};

struct DebugConfig {
  bool stress{};
  Seconds timeout{};
};

struct Config {
  RunConfig run;
  ModelConfig model;
  DataConfig data;
  TrainingConfig training;
  OptimizerConfig optimizer;
  SchedulerConfig lr_scheduler;
  ParallelismConfig parallelism;
  CheckpointConfig checkpoint;
  EvalConfig eval;
  LoggingConfig logging;
  DebugConfig debug;

  /// Where each key that the user gave came from, such as "tiny.yaml:12".
  std::map<std::string, std::string> origins;

  /// For a message about a key: "tiny.yaml:12: model.freeze", or the key alone if nobody gave it.
  std::string cite(const std::string& key) const { return origins.contains(key) ? origins.at(key) + ": " + key : key; }
};

/// Later files win over earlier ones, and overrides (`section.key=value`) over all. Throws InputError.
Config load_config(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& overrides = {});
/// The same for the words of a command line, each a file or an override.
Config load_words(const std::vector<std::string>& words);

/// "bytes", a tokenizer.json or its folder.
Tokenizer open_tokenizer(const std::filesystem::path& name);

/// What the config alone does not tell. A rule that needs an absent fact passes.
struct Job {
  std::optional<int64_t> world_size;
  std::optional<int64_t> steps;
};

/// Refuses keys that cannot go together, and names them. load_config has done so already for an empty Job.
void check_combinations(const Config& config, const Job& job);

/// The resolved config, which loads to the same Config again.
std::string to_yaml(const Config& config);

/// Every key with its default and meaning: as text for `train keys`, and as Markdown tables.
std::string config_help();
std::string config_reference();

}  // namespace quern::trainers

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/hf/weights.h>
#include <quern/nn/lora.h>

namespace quern::nn::hf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* index_name = "model.safetensors.index.json";
constexpr const char* adapter_config_name = "adapter_config.json";

/// Gives a parameter's whole value, with all processes together.
using Gather = std::function<Tensor(const Parameter&)>;

DType stored_dtype(const Parameter& parameter, DType dtype) { return parameter.is_state() ? DType::f32 : dtype; }

int64_t bytes_of(const Parameter& parameter, DType dtype) {
  return parameter.shape().numel() * size_of(stored_dtype(parameter, dtype));
}

std::vector<Parameters> split_into_files(const Parameters& parameters, const ExportOptions& options) {
  std::vector<Parameters> files;
  int64_t room = 0;
  for (const Parameter& parameter : parameters) {
    const int64_t bytes = bytes_of(parameter, options.dtype);
    if (bytes > room) {
      files.emplace_back();
      room = options.max_file_bytes;
    }
    files.back().push_back(parameter);
    room -= bytes;
  }
  return files;
}

void write_tensors(const fs::path& path, const Parameters& parameters, DType dtype, const Gather& gather,
                   const std::string& prefix = "") {
  std::vector<safetensors::Entry> entries;
  for (const Parameter& parameter : parameters) {
    entries.push_back({prefix + parameter.name(), parameter.shape(), stored_dtype(parameter, dtype)});
  }
  safetensors::Writer writer(path, entries, {{"format", "pt"}});
  for (const Parameter& parameter : parameters) writer.write(gather(parameter).values());
  writer.commit();
}

void write_json(const fs::path& path, const json& value) { write_file(path, value.dump(2) + "\n"); }

/// 16 and not 16.0, for the readers that want a whole number.
json plain_number(double value) {
  return value == std::floor(value) && value < 0x1p53 ? json(static_cast<int64_t>(value)) : json(value);
}

/// Returns the names of the files.
std::set<std::string> write_weights(const Parameters& parameters, const fs::path& folder, const ExportOptions& options,
                                    const Gather& gather) {
  const std::vector<Parameters> files = split_into_files(parameters, options);
  if (files.size() == 1) {
    write_tensors(folder / "model.safetensors", parameters, options.dtype, gather);
    return {"model.safetensors"};
  }
  std::set<std::string> names{index_name};
  json weight_map;
  int64_t total_size = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    write_tensors(folder / name, files[i], options.dtype, gather);
    names.insert(name);
    for (const Parameter& parameter : files[i]) {
      weight_map[parameter.name()] = name;
      total_size += bytes_of(parameter, options.dtype);
    }
  }
  write_json(folder / index_name, {{"metadata", {{"total_size", total_size}}}, {"weight_map", weight_map}});
  return names;
}

/// An earlier export's model.safetensors would be loaded in preference to a new index.
void remove_other_weights(const fs::path& folder, const std::set<std::string>& kept) {
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string name = path.filename();
    const bool is_weights = name == index_name || name == "model.safetensors" ||
                            fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
    if (is_weights && !kept.contains(name)) fs::remove(path);
  }
}

Gather merging_adapters(ModuleBase& model) {
  std::map<std::string, AdaptedWeight> adapted;
  for (const AdaptedWeight& each : adapted_weights(model)) adapted.emplace(each.weight.name(), each);
  return [adapted](const Parameter& parameter) {
    const auto found = adapted.find(parameter.name());
    return found == adapted.end() ? parameter.full() : found->second.merged();
  };
}

/// transformers would apply an adapter to the weights beside it, which may hold it already.
void refuse_beside(const fs::path& folder, const char* file, const char* kind) {
  if (fs::exists(folder / file)) reject("{} holds {} ({}); export to another folder", folder.string(), kind, file);
}

/// Whether config.json gives this model. It need not say how the model was trained.
bool is_described_by_its_json(const DecoderConfig& config) {
  if (config.json.empty()) return false;
  DecoderConfig parsed = parse_config(config.json);
  parsed.json = config.json;
  parsed.balancing = config.balancing;
  using Config = DecoderConfig;
  for (const auto rate :
       {&Config::init_std, &Config::embedding_dropout, &Config::attention_dropout, &Config::residual_dropout,
        &Config::aux_loss_coef, &Config::bias_update_rate, &Config::z_loss_coef}) {
    parsed.*rate = config.*rate;
  }
  return parsed == config;
}

/// An adapter's folder has one rank and one alpha, and holds nothing but `exported`.
void require_plain_adapter(ModuleBase& model, const std::vector<AdaptedWeight>& adapted, const Parameters& exported) {
  const AdaptedWeight& first = adapted.front();
  for (const AdaptedWeight& each : adapted) {
    require(each.a.shape()[0] == first.a.shape()[0] && each.alpha == first.alpha,
            "export_adapter: {} and {} differ in r or alpha", first.a.name(), each.a.name());
  }
  const auto names = exported | std::views::transform(&Parameter::name) | std::ranges::to<std::set>();
  for (const Parameter& parameter : model.parameters()) {
    require(!parameter.trainable() || names.contains(parameter.name()),
            "export_adapter: {} is trained too, and an adapter would leave it out", parameter.name());
  }
}

}  // namespace

bool can_export(const DecoderConfig& config) {
  return config.experts == 0 || config.balancing != Balancing::bias || config.family == Family::deepseek_v3;
}

void export_model(Decoder& model, const fs::path& folder, const ExportOptions& options) {
  require(is_floating(options.dtype), "weights cannot be exported as {}", options.dtype);
  require(
      is_described_by_its_json(model.config()),
      "export_model: config.json would describe another model; give hf::parse_config the keys, and leave its result");
  require(model.parent() == nullptr, "export_model: {} is part of another module, so its names are not transformers'",
          model.label());
  if (!can_export(model.config())) {
    reject("a model with balancing: bias cannot be exported, because in transformers only deepseek_v3 has that bias");
  }
  refuse_beside(folder, adapter_config_name, "an adapter");
  const Parameters parameters = base_parameters(model);
  const Gather gather = merging_adapters(model);
  if (!options.writes) {
    std::ranges::for_each(parameters, gather);
    return;
  }
  fs::create_directories(folder);
  remove_other_weights(folder, write_weights(parameters, folder, options, gather));
  json config = json::parse(model.config().json);
  config["dtype"] = config["torch_dtype"] = options.dtype == DType::f32 ? "float32" : "bfloat16";
  if (model.config().prediction_layers > 0) config["num_nextn_predict_layers"] = 0;
  write_json(folder / "config.json", config);
}

void export_adapter(ModuleBase& model, const fs::path& folder, const std::string& base_model,
                    const ExportOptions& options) {
  require(is_floating(options.dtype), "weights cannot be exported as {}", options.dtype);
  const std::vector<AdaptedWeight> adapted = adapted_weights(model);
  if (adapted.empty()) reject("there is no adapter to export, because the model has no LoRA");
  refuse_beside(folder, "config.json", "a model");
  Parameters parameters;
  for (const AdaptedWeight& each : adapted) parameters.insert(parameters.end(), {each.a, each.b});
  require_plain_adapter(model, adapted, parameters);
  if (!options.writes) {
    std::ranges::for_each(parameters, &Parameter::full);
    return;
  }
  fs::create_directories(folder);
  write_tensors(folder / "adapter_model.safetensors", parameters, options.dtype, &Parameter::full, "base_model.model.");
  const AdaptedWeight& first = adapted.front();
  write_json(folder / adapter_config_name, {{"peft_type", "LORA"},
                                            {"task_type", "CAUSAL_LM"},
                                            {"base_model_name_or_path", base_model},
                                            {"r", first.a.shape()[0]},
                                            {"lora_alpha", plain_number(first.alpha)},
                                            {"lora_dropout", first.dropout},
                                            {"target_modules", adapted_targets(model)},
                                            {"fan_in_fan_out", first.transposed},
                                            {"bias", "none"},
                                            {"inference_mode", true}});
}

}  // namespace quern::nn::hf

#include <set>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>
#include <quern/nn/hf/weights.h>

namespace quern::nn::hf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* index_name = "model.safetensors.index.json";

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

void write_tensors(const fs::path& path, const Parameters& parameters, DType dtype) {
  std::vector<safetensors::Entry> entries;
  for (const Parameter& parameter : parameters) {
    entries.push_back({parameter.name(), parameter.shape(), stored_dtype(parameter, dtype)});
  }
  safetensors::Writer writer(path, entries, {{"format", "pt"}});
  for (const Parameter& parameter : parameters) writer.write(parameter.full().values());
  writer.commit();
}

void write_json(const fs::path& path, const json& value) {
  AtomicFile file(path);
  file.write(value.dump(2) + "\n");
  file.commit();
}

/// Returns the names of the files.
std::set<std::string> write_weights(const Parameters& parameters, const fs::path& folder,
                                    const ExportOptions& options) {
  const std::vector<Parameters> files = split_into_files(parameters, options);
  if (files.size() == 1) {
    write_tensors(folder / "model.safetensors", parameters, options.dtype);
    return {"model.safetensors"};
  }
  std::set<std::string> names{index_name};
  json weight_map;
  int64_t total_size = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    write_tensors(folder / name, files[i], options.dtype);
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

}  // namespace

bool can_export(const DecoderConfig& config) {
  return config.experts == 0 || config.balancing != Balancing::bias || config.family == Family::deepseek_v3;
}

void export_model(Decoder& model, const fs::path& folder, const ExportOptions& options) {
  require(is_floating(options.dtype), "weights cannot be exported as {}", options.dtype);
  require(!model.config().json.empty(), "only a model whose config comes from hf::parse_config can be exported");
  if (!can_export(model.config())) {
    reject("a model with balancing: bias cannot be exported, because in transformers only deepseek_v3 has that bias");
  }
  if (!options.writes) {
    for (const Parameter& parameter : model.parameters()) parameter.full();
    return;
  }
  fs::create_directories(folder);
  remove_other_weights(folder, write_weights(model.parameters(), folder, options));
  json config = json::parse(model.config().json);
  config["dtype"] = config["torch_dtype"] = options.dtype == DType::f32 ? "float32" : "bfloat16";
  if (model.config().prediction_layers > 0) config["num_nextn_predict_layers"] = 0;
  write_json(folder / "config.json", config);
}

}  // namespace quern::nn::hf

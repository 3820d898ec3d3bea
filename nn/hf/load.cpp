#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include <quern/core/io/safetensors.h>
#include <quern/nn/hf/config_reader.h>
#include <quern/nn/hf/weights.h>

namespace quern::nn::hf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using safetensors::StoredTensor;

json read_json(const fs::path& path) { return parse_object(MappedFile(path).text(), path.string()); }

std::set<fs::path> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::exists(index)) {
    reject("{} has no model.safetensors and no model.safetensors.index.json; transformers' save_pretrained writes them",
           folder.string());
  }
  const json weight_map = read_json(index)["weight_map"];
  if (!weight_map.is_object()) reject("{} has no weight_map", index.string());
  std::set<fs::path> files;
  for (const json& file : weight_map) {
    if (!file.is_string() || fs::path(file.get<std::string>()).has_parent_path()) {
      reject("{} lists {}, which is not the name of a file beside it", index.string(), file.dump());
    }
    files.insert(folder / file.get<std::string>());
  }
  return files;
}

void refuse_quantized(const fs::path& folder) {
  const fs::path config = folder / "config.json";
  if (fs::exists(config) && !read_json(config)["quantization_config"].is_null()) {
    reject("{} has a quantization_config, and Quern loads no quantized weights", config.string());
  }
}

/// A model that was saved without its head lacks the first part of every name.
std::string without_base(const std::string& name) {
  const bool has_base = name.starts_with("transformer.") || name.starts_with("model.");
  return has_base ? name.substr(name.find('.') + 1) : name;
}

/// Constants that older versions of transformers saved among the weights.
bool is_stale_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

std::string describe(std::string_view kind, std::span<const std::string> faults) {
  if (faults.empty()) return {};
  const std::span shown = faults.first(std::min<size_t>(faults.size(), 8));
  const std::string rest =
      shown.size() < faults.size() ? fmt::format(", and {} more", faults.size() - shown.size()) : "";
  return fmt::format("\n  {}: {}{}", kind, fmt::join(shown, ", "), rest);
}

/// A folder's tensors, each matched with a parameter.
class Weights {
 public:
  Weights(ModuleBase& model, const fs::path& folder) : folder_(folder) {
    refuse_quantized(folder);
    for (const fs::path& file : weight_files(folder)) files_.emplace_back(file);
    for (const safetensors::Reader& file : files_) {
      for (const auto& [name, tensor] : file.tensors()) {
        if (is_stale_buffer(name)) continue;
        if (!unclaimed_.emplace(name, &tensor).second) reject("{} is in two files of {}", name, folder.string());
      }
    }
    for (const ModuleBase* module : model.modules()) {
      for (const auto& [name, parameter] : module->own_parameters()) claim(name, parameter);
    }
    check(model.parameters());
  }

  std::vector<float> read(const Parameter& parameter, int64_t first, int64_t count) const {
    const std::vector<Source>& sources = sources_.at(parameter.name());
    std::vector<float> values(count);
    sources.front().tensor->read(first, values);
    for (const Source& twin : std::span(sources).subspan(1)) {
      std::vector<float> other(count);
      twin.tensor->read(first, other);
      if (other != values) {
        reject("{} and {} differ in {}, but the model ties them; set tie_word_embeddings to false",
               sources.front().name, twin.name, folder_.string());
      }
    }
    return values;
  }

 private:
  struct Source {
    std::string name;
    const StoredTensor* tensor;
  };

  void claim(const std::string& name, const Parameter& parameter) {
    const auto found = unclaimed_.extract(unclaimed_.contains(name) ? name : without_base(name));
    if (found) sources_[parameter.name()].push_back({found.key(), found.mapped()});
  }

  void check(const Parameters& parameters) const {
    std::vector<std::string> missing;
    std::vector<std::string> misshapen;
    std::vector<std::string> unreadable;
    for (const Parameter& parameter : parameters) {
      if (!sources_.contains(parameter.name())) {
        missing.push_back(parameter.name());
        continue;
      }
      for (const auto& [name, tensor] : sources_.at(parameter.name())) {
        if (!tensor->is_readable()) {
          unreadable.push_back(fmt::format("{} is {}", name, tensor->dtype));
        } else if (!std::ranges::equal(tensor->shape, parameter.shape())) {
          misshapen.push_back(
              fmt::format("{} is [{}] and not {}", name, fmt::join(tensor->shape, ", "), parameter.shape()));
        }
      }
    }
    std::vector<std::string> unexpected;
    unexpected.reserve(unclaimed_.size());
    for (const auto& [name, tensor] : unclaimed_) unexpected.push_back(name);

    const std::string faults = describe("missing", missing) + describe("unexpected", unexpected) +
                               describe("wrong shape", misshapen) +
                               describe("quantized, or otherwise not F32, F16 or BF16", unreadable);
    if (!faults.empty()) reject("the weights in {} do not fit the model:{}", folder_.string(), faults);
  }

  fs::path folder_;
  std::vector<safetensors::Reader> files_;
  std::map<std::string, const StoredTensor*> unclaimed_;
  std::map<std::string, std::vector<Source>> sources_;  ///< by parameter; a tied one may be stored under each name
};

}  // namespace

void check_weights(ModuleBase& model, const fs::path& folder) { const Weights checked(model, folder); }

void load_weights(ModuleBase& model, const fs::path& folder) {
  const Weights weights(model, folder);
  for (const Parameter& parameter : model.parameters()) {
    const Tensor& master = parameter.shard().master;
    const std::vector<float> values = weights.read(parameter, parameter.shard().begin, master.numel());
    parameter.assign_shard(Tensor::from(values, master.shape(), master.device()));
    synchronize(master.device());  // else queued copies could hold the whole shard in host memory
  }
}

}  // namespace quern::nn::hf

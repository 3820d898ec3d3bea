#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <sys/mman.h>
#include <unistd.h>

#include <quern/core/io/json.h>
#include <quern/core/io/safetensors.h>
#include <quern/core/raw.h>
#include <quern/nn/fp8.h>
#include <quern/nn/hf/config_reader.h>
#include <quern/nn/hf/weights.h>
#include <quern/nn/lora.h>
#include <quern/nn/moe/experts.h>

namespace quern::nn::hf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using safetensors::StoredTensor;

/// Loading takes a few copies of this many elements, beside the shard itself.
constexpr int64_t piece_size = int64_t{1} << 20;

/// The pages of a mapped file count as this process's memory from when they are read until they are given back.
void release_pages(std::span<const std::byte> bytes) {
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  madvise(const_cast<std::byte*>(bytes.data()) - lead, lead + bytes.size(), MADV_DONTNEED);
}

json read_json(const fs::path& path) { return parse_json_object(MappedFile(path).text(), path.string()); }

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

/// transformers would apply it, and so load another model.
void refuse_adapter(const fs::path& folder) {
  if (fs::exists(folder / "adapter_config.json"))
    reject("{} holds an adapter, which Quern does not load; merge it with PEFT's merge_and_unload", folder.string());
}

/// A model that was saved without its head lacks the first part of every name.
std::string without_base(const std::string& name) {
  const bool has_base = name.starts_with("transformer.") || name.starts_with("model.");
  return has_base ? name.substr(name.find('.') + 1) : name;
}

/// With its experts fused, Mixtral names their layer as the other families do.
std::string with_plain_mlp(std::string name) {
  constexpr std::string_view own = ".block_sparse_moe.";
  const size_t at = name.find(own);
  return at == std::string::npos ? name : name.replace(at, own.size(), ".mlp.");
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
    refuse_adapter(folder);
    for (const fs::path& file : weight_files(folder)) files_.emplace_back(file);
    for (const safetensors::Reader& file : files_) {
      for (const auto& [name, tensor] : file.tensors()) {
        if (is_stale_buffer(name) || tensor.numel == 0) continue;
        if (!unclaimed_.emplace(name, &tensor).second) reject("{} is in two files of {}", name, folder.string());
      }
    }
    for (const ModuleBase* module : model.modules()) {
      for (const auto& [name, parameter] : module->own_parameters()) claim(name, parameter);
      if (const auto* experts = dynamic_cast<const Experts*>(module)) claim_fused(*experts);
    }
    if (const auto* decoder = dynamic_cast<const Decoder*>(&model)) {
      skip_prediction_layers(decoder->config());
      if (!can_export(decoder->config())) excuse_biases(base_parameters(model));
    }
    check(base_parameters(model));
  }

  const Notes& notes() const { return notes_; }

  std::vector<float> read(const Parameter& parameter, int64_t first, int64_t count) const {
    const std::vector<Source>& sources = sources_.at(parameter.name());
    std::vector<float> values(count);
    if (sources.empty()) return values;
    sources.front().read(first, values);
    for (const Source& twin : std::span(sources).subspan(1)) {
      std::vector<float> other(count);
      twin.read(first, other);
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
    const StoredTensor* tensor = nullptr;
    Shape shape;         ///< that the tensor must have
    int64_t offset = 0;  ///< of the parameter within it

    void read(int64_t first, std::span<float> out) const {
      tensor->read(offset + first, out);
      release_pages(tensor->bytes);
    }
  };

  std::optional<Source> take(const std::string& name, const Shape& shape) {
    for (const std::string& spelling :
         {name, without_base(name), with_plain_mlp(name), without_base(with_plain_mlp(name))}) {
      if (const auto found = unclaimed_.extract(spelling)) return Source{spelling, found.mapped(), shape};
    }
    return {};
  }

  void claim(const std::string& name, const Parameter& parameter) {
    if (const auto source = take(name, parameter.shape())) sources_[parameter.name()].push_back(*source);
  }

  /// A fused tensor holds some of each expert's matrices, one expert after another.
  void claim_fused(const Experts& experts) {
    for (const auto& [name, first, count] : {std::tuple{"gate_up_proj", 0, 2}, {"down_proj", 2, 1}}) {
      const Parameter& sample = experts.parameters_of(0)[first];
      if (sources_.contains(sample.name())) continue;
      const Shape& matrix = sample.shape();
      auto source = take(experts.path() + "." + name, {experts.count(), count * matrix[0], matrix[1]});
      if (!source) continue;
      for (int64_t i = 0; i < experts.count() * count; ++i, source->offset += matrix.numel()) {
        sources_[experts.parameters_of(i / count)[first + i % count].name()].push_back(*source);
      }
    }
  }

  void skip_prediction_layers(const DecoderConfig& config) {
    for (int64_t layer = config.layers; layer < config.layers + config.prediction_layers; ++layer) {
      const std::string prefix = fmt::format("model.layers.{}.", layer);
      // Without its own projection it is an ordinary layer, of which the config has too few.
      if (!unclaimed_.contains(prefix + "eh_proj.weight")) return;
      const size_t skipped =
          std::erase_if(unclaimed_, [&](const auto& entry) { return entry.first.starts_with(prefix); });
      notes_.push_back(
          fmt::format("skipped the {} tensors of {}*, a multi-token prediction layer, which Quern does not train",
                      skipped, prefix));
    }
  }

  void excuse_biases(const Parameters& parameters) {
    int64_t absent = 0;
    for (const Parameter& parameter : parameters) {
      if (parameter.is_state() && sources_.try_emplace(parameter.name()).second) ++absent;
    }
    if (absent > 0) notes_.push_back(fmt::format("{} has no router biases, so they start at zero", folder_.string()));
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
      for (const auto& [name, tensor, shape, offset] : sources_.at(parameter.name())) {
        if (offset > 0) continue;  // a fused tensor is checked once
        if (!tensor->is_readable()) {
          unreadable.push_back(fmt::format("{} is {}", name, tensor->dtype));
        } else if (!std::ranges::equal(tensor->shape, shape)) {
          misshapen.push_back(fmt::format("{} is [{}] and not {}", name, fmt::join(tensor->shape, ", "), shape));
        }
      }
    }
    const auto unexpected = unclaimed_ | std::views::keys | std::ranges::to<std::vector>();

    const std::string faults = describe("missing", missing) + describe("unexpected", unexpected) +
                               describe("wrong shape", misshapen) +
                               describe("quantized, or otherwise not F32, F16 or BF16", unreadable);
    if (!faults.empty()) reject("the weights in {} do not fit the model:{}", folder_.string(), faults);
  }

  fs::path folder_;
  std::vector<safetensors::Reader> files_;
  std::map<std::string, const StoredTensor*> unclaimed_;
  std::map<std::string, std::vector<Source>> sources_;  ///< by parameter; a tied one may be stored under each name
  Notes notes_;
};

}  // namespace

Parameters base_parameters(ModuleBase& model) {
  std::set<std::string> added;
  for (const AdaptedWeight& adapted : adapted_weights(model)) added.insert({adapted.a.name(), adapted.b.name()});
  added.emplace(Fp8::scales_name);
  Parameters parameters = model.parameters();
  std::erase_if(parameters, [&](const Parameter& parameter) { return added.contains(parameter.name()); });
  return parameters;
}

Notes check_weights(ModuleBase& model, const fs::path& folder) { return Weights(model, folder).notes(); }

Notes load_weights(ModuleBase& model, const fs::path& folder) {
  if (model.store()) model.store()->announce("loads pretrained weights", {});
  const Weights weights(model, folder);
  for (const Parameter& parameter : base_parameters(model)) {
    const Shard& shard = parameter.shard();
    for (int64_t first = 0; first < shard.master.numel(); first += piece_size) {
      const int64_t count = std::min(piece_size, shard.master.numel() - first);
      const Device device = shard.master.device();
      const Tensor piece = Tensor::from(weights.read(parameter, shard.begin + first, count), {count}, device);
      raw::copy(piece, raw::slice(shard.master, 0, first, first + count));
      synchronize(device);  // else queued copies could hold the whole shard in host memory
    }
    if (shard.compute) raw::copy(shard.master, shard.compute);
    parameter.mark_assigned();
  }
  return weights.notes();
}

DType lossless_dtype(const fs::path& folder) {
  for (const fs::path& path : weight_files(folder)) {
    const safetensors::Reader file(path);
    for (const auto& [name, tensor] : file.tensors()) {
      if (tensor.shape.size() > 1 && tensor.dtype != "BF16" && !is_stale_buffer(name)) return DType::f32;
    }
  }
  return DType::bf16;
}

}  // namespace quern::nn::hf

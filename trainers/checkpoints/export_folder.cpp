#include <quern/core/io/atomic_file.h>
#include <quern/nn/hf/weights.h>
#include <quern/trainers/checkpoints/export_folder.h>
#include <quern/trainers/checkpoints/saved_model.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

constexpr const char* mark_name = ".quern-export";

/// Before the weights, so that an export that is cut short can be made again.
void mark(const fs::path& folder) {
  fs::create_directories(folder);
  write_file(folder / mark_name, "train may replace the model in this folder.\n");
}

void write_companions(const nn::Decoder& model, const dist::Texts& companions, const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
    if (!companions.contains(name)) fs::remove(folder / name);
  }
  for (const auto& [name, text] : companions) write_file(folder / name, text);

  const auto tokenizer = companions.find("tokenizer.json");
  if (model.config().family == nn::Family::qwen2 && tokenizer != companions.end() &&
      !tokenizer->second.contains("\"NFC\"")) {
    fmt::print(stderr,
               "warning: AutoTokenizer applies Qwen's own rules to any qwen2 model, and this tokenizer has others; "
               "load it with PreTrainedTokenizerFast\n");
  }
}

}  // namespace

void check_export_folder(const fs::path& folder, const fs::path& base) {
  if (!exists(folder)) return;
  const auto refuse = [&](const std::string& what) {
    reject("cannot export to {}, which {}; give a folder of its own", folder.string(), what);
  };
  if (!is_directory(folder)) refuse("is a file");
  if (holds_checkpoint(folder)) refuse("is a run's");
  if (std::error_code absent; equivalent(folder, base, absent)) refuse("holds the model that the run started from");
  if (exists(folder / mark_name)) return;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() == ".safetensors" || file.extension() == ".json")
      refuse(fmt::format("holds {}, and is no export of train's", file.filename().string()));
  }
}

void export_folder(nn::Decoder& model, const dist::Texts& companions, const fs::path& folder, DType dtype,
                   bool writes) {
  if (writes) mark(folder);
  nn::hf::export_model(model, folder, {.dtype = dtype, .writes = writes});
  if (writes) write_companions(model, companions, folder);
}

void export_adapter_folder(nn::Decoder& model, const dist::Texts& companions, const fs::path& folder,
                           const std::string& base_model, bool writes) {
  if (writes) mark(folder);
  nn::hf::export_adapter(model, folder, base_model, {.writes = writes});
  if (writes) write_companions(model, companions, folder);
}

}  // namespace quern::trainers

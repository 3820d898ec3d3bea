#include <nlohmann/json.hpp>

#include <quern/core/io/json.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/hf/weights.h>
#include <quern/trainers/blaming.h>
#include <quern/trainers/checkpoints/saved_model.h>
#include <quern/trainers/config/yaml.h>
#include <quern/trainers/text_model.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

/// A config's `eos_token_id` is one id, a list of them, or null.
void add_stop_tokens(std::string_view text, const fs::path& file, std::vector<int32_t>& ids) {
  for (const nlohmann::json& id : parse_json_object(text, file.string()).value("eos_token_id", nlohmann::json())) {
    if (!id.is_number_integer()) reject("{}: eos_token_id must hold token ids, not {}", file.string(), id.dump());
    ids.push_back(id.get<int32_t>());
  }
}

TextModel load_run(const fs::path& folder, const nn::Placement& placement) {
  auto [model, checkpoint, files] = load_saved_model(folder, placement);
  if (!files.contains("tokenizer.json"))
    reject("{} was trained on token ids without a data.tokenizer, so it has no text", folder.string());
  // A model that started from random weights has met no position past those of its samples.
  const dist::Texts& notes = checkpoint.notes();
  const int64_t window = notes.at("model.from_pretrained") == "unset" ? std::stoll(notes.at("data.seq_len"))
                                                                      : model->config().max_positions;
  TextModel loaded{std::move(model), Tokenizer::parse(files, checkpoint.folder()), {}, window};
  if (const auto extra = files.find("generation_config.json"); extra != files.end()) {
    add_stop_tokens(extra->second, checkpoint.folder() / extra->first, loaded.stop_tokens);
  }
  return loaded;
}

TextModel load_pretrained(const fs::path& folder, const nn::Placement& placement) {
  const fs::path file = folder / "config.json";
  if (std::error_code ignored; !fs::exists(file, ignored))
    reject("{} holds no checkpoint and no config.json; give a run.dir or a Hugging Face folder", folder.string());
  const std::string text = read_config_file(file);
  const nn::DecoderConfig config = blaming(file.string(), [&] { return nn::hf::parse_config(text); });
  TextModel loaded{std::make_unique<nn::Decoder>(config), Tokenizer::open(folder), {}, config.max_positions};
  if (const fs::path extra = folder / "generation_config.json"; fs::exists(extra))
    add_stop_tokens(read_config_file(extra), extra, loaded.stop_tokens);

  for (const std::string& note : nn::hf::check_weights(*loaded.model, folder)) fmt::print(stderr, "note: {}\n", note);
  nn::freeze(*loaded.model, "*");
  nn::initialize(*loaded.model, placement);
  nn::hf::load_weights(*loaded.model, folder);
  return loaded;
}

}  // namespace

TextModel TextModel::load(const fs::path& folder, const nn::Placement& placement) {
  TextModel loaded = holds_checkpoint(folder) ? load_run(folder, placement) : load_pretrained(folder, placement);
  add_stop_tokens(loaded.model->config().json, folder / "config.json", loaded.stop_tokens);
  if (const auto eos = loaded.tokenizer.eos()) loaded.stop_tokens.push_back(*eos);
  return loaded;
}

}  // namespace quern::trainers

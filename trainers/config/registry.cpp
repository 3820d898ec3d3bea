#include <algorithm>

#include <quern/nn/hf/config.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/registry.h>

namespace quern::trainers {
namespace {

std::map<std::string, RegisteredModel>& registry() {
  static std::map<std::string, RegisteredModel> models;
  return models;
}

}  // namespace

void register_model(const std::string& model_type, RegisteredModel model) {
  require(!is_family(model_type), "the model {} is one of Quern's families; give yours another name", model_type);
  require(model.make != nullptr, "the model {} has no function to make it", model_type);
  for (const auto& [key, value] : model.defaults) {
    require(!key.empty() && key.find_first_of(".=: ") == std::string::npos,
            "the model {} declares the key \"{}\", but a key must be one word, such as hidden_size", model_type, key);
    require(key != "model_type" && !std::ranges::contains(declared_paths(), "model." + key),
            "the model {} declares model.{}, which is train's", model_type, key);
  }
  const bool is_new = registry().emplace(model_type, std::move(model)).second;
  require(is_new, "the model {} is registered twice", model_type);
}

const std::map<std::string, RegisteredModel>& registered_models() { return registry(); }

bool is_family(const std::string& model_type) {
  try {
    return !nn::hf::config_keys(model_type).empty();
  } catch (const nn::hf::ConfigError&) {
    return false;
  }
}

}  // namespace quern::trainers

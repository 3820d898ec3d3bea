#include <algorithm>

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
  require(model.make != nullptr, "the model {} has no function to make it", model_type);
  for (const auto& [key, value] : model.defaults) {
    require(std::ranges::count(declared_paths(), "model." + key) == 0,
            "the model {} declares model.{}, which is train's", model_type, key);
  }
  const bool is_new = registry().emplace(model_type, std::move(model)).second;
  require(is_new, "the model {} is registered twice", model_type);
}

const RegisteredModel* find_registered(const std::string& model_type) {
  const auto found = registry().find(model_type);
  return found == registry().end() ? nullptr : &found->second;
}

}  // namespace quern::trainers

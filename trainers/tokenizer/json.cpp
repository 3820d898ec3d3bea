#include <nlohmann/json.hpp>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/json.h>

namespace quern::trainers::tokenizing {
namespace {

using nlohmann::json;

constexpr size_t max_stages = 64;

}  // namespace

Node Node::operator[](const std::string& key) const {
  static const json null;
  if (!is_null() && !value_->is_object()) refuse("it must be an object");
  const auto found = value_->find(key);
  return {found == value_->end() ? &null : &*found, place_ + (place_.ends_with(": ") ? "" : ".") + key};
}

std::vector<Node> Node::items() const {
  std::vector<Node> items;
  for_each_item([&](const Node& item) { items.push_back(item); });
  return items;
}

void Node::for_each_item(const std::function<void(const Node&)>& visit) const {
  if (!is_null() && !is_list()) refuse("it must be a list");
  for (size_t i = 0; i < size(); ++i) visit({&(*value_)[i], fmt::format("{}[{}]", place_, i)});
}

void Node::for_each_member(const std::function<void(const std::string&, const Node&)>& visit) const {
  if (!is_null() && !value_->is_object()) refuse("it must be an object");
  for (const auto& [key, value] : value_->items())
    visit(key, {&value, fmt::format("{}[{}]", place_, json(key).dump())});
}

bool Node::is_null() const { return value_->is_null(); }
bool Node::is_text() const { return value_->is_string(); }
bool Node::is_list() const { return value_->is_array(); }
bool Node::is_integer() const { return value_->is_number_unsigned(); }
size_t Node::size() const { return value_->size(); }

const std::string& Node::text() const {
  if (!is_text()) refuse("it must be a string");
  return value_->get_ref<const std::string&>();
}

bool Node::flag(bool fallback) const {
  if (is_null()) return fallback;
  if (!value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

int32_t Node::integer(int64_t most) const {
  if (!is_integer() || value_->get<double>() > static_cast<double>(most)) {
    refuse(fmt::format("it must be a whole number from 0 to {}", most));
  }
  return value_->get<int32_t>();
}

void Node::lacks(std::string_view feature) const {
  const bool inactive = is_null() || *value_ == 0 || (is_text() && text().empty());
  if (!inactive) refuse(fmt::format("Quern has no {}, so it must be null", feature));
}

void Node::refuse(std::string_view advice) const {
  reject("{} is {:.200}: {}", place_, is_null() ? "missing" : value_->dump(), advice);
}

std::vector<Node> stages_of(const Node& node, const std::string& list) {
  if (node.is_null()) return {};
  if (node["type"].text() != "Sequence") return {node};
  if (!node[list].is_list()) node[list].refuse("it must be a list");
  std::vector<Node> stages;
  node[list].for_each_item([&](const Node& item) {
    for (Node& stage : stages_of(item, list)) stages.push_back(std::move(stage));
    if (stages.size() > max_stages) node[list].refuse(fmt::format("it may have at most {} stages", max_stages));
  });
  return stages;
}

}  // namespace quern::trainers::tokenizing

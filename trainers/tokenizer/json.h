#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace quern::trainers::tokenizing {

/// A JSON value that knows where it stands, so that a wrong one is refused with its file and key.
/// A key that is absent reads as null.
class Node {
 public:
  Node(const nlohmann::json& root, const std::string& file) : value_(&root), place_(file + ": ") {}

  Node operator[](const std::string& key) const;
  /// Null has none.
  std::vector<Node> items() const;
  void for_each_item(const std::function<void(const Node&)>& visit) const;
  void for_each_member(const std::function<void(const std::string&, const Node&)>& visit) const;

  bool is_null() const;
  bool is_text() const;
  bool is_list() const;
  bool is_integer() const;
  size_t size() const;
  const std::string& text() const;
  std::string text(std::string_view fallback) const { return is_null() ? std::string(fallback) : text(); }
  bool flag(bool fallback) const;
  /// From 0 to `most`.
  int32_t integer(int64_t most = INT32_MAX) const;

  /// Refuses anything but null, zero or an empty string, because it asks for `feature`.
  void lacks(std::string_view feature) const;
  /// Throws an InputError that gives the file, the key, its value and then `advice`.
  [[noreturn]] void refuse(std::string_view advice) const;

 private:
  Node(const nlohmann::json* value, std::string place) : value_(value), place_(std::move(place)) {}

  const nlohmann::json* value_;
  std::string place_;
};

/// The stages of a normalizer, decoder or the like, with every Sequence opened. `list` is the key of its stages.
std::vector<Node> stages_of(const Node& node, const std::string& list);

}  // namespace quern::trainers::tokenizing

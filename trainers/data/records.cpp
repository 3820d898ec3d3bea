#include <algorithm>
#include <array>
#include <limits>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <quern/trainers/config/yaml.h>
#include <quern/trainers/data/records.h>
#include <quern/trainers/data/samples.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

/// Tables that were converted to JSON have null where a row lacks a column.
bool has(const json& object, const std::string& field) {
  const auto found = object.find(field);
  return found != object.end() && !found->is_null();
}

/// Printing a list or an object would recurse as deep as the input goes.
std::string shown(const json& value) {
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  return value.is_null() ? "missing or null" : fmt::format("{:.60}", value.dump());
}

std::string take_text(json& value, std::string_view name) {
  if (!value.is_string()) reject("{} is {}, but must be a string", name, shown(value));
  return std::move(value.get_ref<std::string&>());
}

std::vector<int32_t> take_ids(const json& list, std::string_view name, bool may_be_unscored) {
  if (!list.is_array()) reject("{} is {}, but must be a list of token ids", name, shown(list));
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const json& id : list) {
    const bool valid = id.is_number_unsigned() ? id.get<uint64_t>() <= std::numeric_limits<int32_t>::max()
                                               : may_be_unscored && id.is_number_integer() && id == unscored;
    if (!valid) {
      reject("{}[{}] is {}, but must be a token id{}", name, ids.size(), shown(id), may_be_unscored ? " or -100" : "");
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

void refuse_tools(const json& object, const std::string& field) {
  if (has(object, field) && !object[field].empty()) {
    reject("the chat has {}, which Quern does not render; write them into the content of a message", field);
  }
}

std::vector<Message> take_messages(json& list) {
  if (!list.is_array()) reject("messages is {}, but must be a list of objects with role and content", shown(list));
  std::vector<Message> messages;
  for (json& message : list) {
    const std::string name = fmt::format("messages[{}]", messages.size());
    if (!message.is_object()) reject("{} is {}, but must be an object with role and content", name, shown(message));
    refuse_tools(message, "tool_calls");
    messages.push_back({take_text(message["role"], name + ".role"), take_text(message["content"], name + ".content")});
    // A template would silently leave out a turn of "human", and write one of "Assistant" unscored.
    constexpr auto roles = std::to_array<std::string_view>({"system", "user", "assistant", "tool"});
    if (const std::string& role = messages.back().role; !std::ranges::contains(roles, role))
      reject("{}.role is {}, but must be one of {}", name, shown(role), fmt::join(roles, ", "));
  }
  if (!std::ranges::contains(messages, "assistant", &Message::role)) {
    reject("no message has the role assistant, so nothing would be scored");
  }
  return messages;
}

json parse_object(std::string_view line) {
  json object;
  try {
    object = json::parse(line);
  } catch (const json::exception& error) {
    if (line.contains("}\r{")) reject("the lines end with CR alone; save them with LF or CRLF");
    if (line.starts_with('[')) reject("a list starts here; make it one record a line with `jq -c '.[]'`");
    const std::string_view reason = error.what();
    const size_t column = reason.find("column");
    reject("the line is not valid JSON in UTF-8 ({:.200}); each line must hold one whole record",
           reason.substr(column == std::string_view::npos ? reason.find(' ') + 1 : column));
  }
  if (!object.is_object()) reject("the line holds {}, but must hold one JSON object", shown(object));
  return object;
}

FileKind kind_of(const json& object, const DataConfig& data) {
  const bool prompt = has(object, data.prompt_field);
  const bool response = has(object, data.response_field);
  if (has(object, "input_ids")) return FileKind::labelled;
  if (prompt && response) return FileKind::pairs;
  if (has(object, "messages")) return FileKind::chats;
  // One of two fields that the user named is a misspelling of the other, and no reason to train on `text`.
  const bool half_a_pair = (prompt && data.prompt_field != "prompt") || (response && data.response_field != "response");
  if (has(object, "text") && !half_a_pair) return FileKind::text_records;

  std::vector<std::string> fields;
  for (const auto& [name, value] : object.items()) fields.push_back(value.is_null() ? name + " (null)" : name);
  reject(
      "the record has the fields [{:.200}], but needs text; or {} (set data.prompt_field and data.response_field "
      "for other names); or messages; or input_ids and labels",
      fmt::format("{}", fmt::join(fields, ", ")), fields_of(FileKind::pairs, data));
}

}  // namespace

Record parse_record(std::string_view line, const DataConfig& data) {
  json object = parse_object(line);
  Record record{kind_of(object, data)};
  if (record.kind == FileKind::text_records) {
    record.text = take_text(object["text"], "text");
  } else if (record.kind == FileKind::pairs) {
    record.text = take_text(object[data.prompt_field], data.prompt_field) + data.separator;
    record.response_begin = record.text.size();
    record.text += take_text(object[data.response_field], data.response_field);
  } else if (record.kind == FileKind::chats) {
    refuse_tools(object, "tools");
    record.messages = take_messages(object["messages"]);
  } else {
    record.ids = take_ids(object["input_ids"], "input_ids", false);
    record.labels = take_ids(object["labels"], "labels", true);
    if (record.ids.empty() || record.ids.size() != record.labels.size()) {
      reject("there are {} input_ids and {} labels, but there must be as many of each, and at least one",
             record.ids.size(), record.labels.size());
    }
  }
  return record;
}

void for_each_record(const std::filesystem::path& path, std::string_view text, ByteRange range,
                     const std::function<bool(std::string_view)>& visit) {
  for (size_t begin = range.begin; begin < range.end;) {
    const std::string_view line = text.substr(begin, text.find('\n', begin) - begin);
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos && !visit(line)) return;
    } catch (const InputError& error) {
      reject("{}:{}: {}", path.string(), line_at(text, begin), error.what());
    }
    begin += line.size() + 1;
  }
}

FileKind kind_of_records(const std::filesystem::path& path, std::string_view text, const DataConfig& data) {
  std::optional<FileKind> kind;
  for_each_record(path, text, {0, text.size()}, [&](std::string_view line) {
    kind = kind_of(parse_object(line), data);
    return false;
  });
  if (!kind) reject("{} has only blank lines", path.string());
  return *kind;
}

std::string fields_of(FileKind kind, const DataConfig& data) {
  if (kind == FileKind::pairs) return fmt::format("{} and {}", data.prompt_field, data.response_field);
  if (kind == FileKind::chats) return "messages";
  return kind == FileKind::labelled ? "input_ids and labels" : "text";
}

}  // namespace quern::trainers

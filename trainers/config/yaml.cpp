// The tree is built from yaml-cpp's events, because its own takes duplicate keys and lets aliases multiply unseen.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <quern/trainers/config/yaml.h>
#include <quern/trainers/data/text_file.h>

namespace quern::trainers {
namespace {

constexpr int64_t max_file_kib = 512;
constexpr size_t max_tree_bytes = 16 << 20;
constexpr size_t max_depth = 16;

size_t bytes_in(const Value& value) {
  size_t bytes = sizeof(Value) + value.text.size() + value.name.size() + value.origin.size();
  for (const Value& item : value.items) bytes += bytes_in(item);
  return bytes;
}

/// A note on a character that looks like a space and is none to YAML, or nothing.
std::string point_out_false_space(std::string_view text) {
  for (const auto& [mark, name] : {std::pair{"\t", "tab"}, std::pair{"\xc2\xa0", "no-break space"}}) {
    if (const size_t at = text.find(mark); at != std::string_view::npos) {
      return fmt::format("; line {} has a {}, so try plain spaces there", line_at(text, at), name);
    }
  }
  return "";
}

class TreeBuilder final : public YAML::EventHandler {
 public:
  TreeBuilder(std::string source, bool with_lines) : source_(std::move(source)), with_lines_(with_lines) {}

  Value build(const std::string& text) {
    if (text.contains('\0')) reject("{} is not UTF-8 text; save it as UTF-8", source_);
    // yaml-cpp would take such a file for one line, and that for a comment if it starts with one.
    if (with_lines_ && text.contains('\r') && !text.contains('\n')) {
      reject("{} ends its lines with CR alone; save it with LF or CRLF", source_);
    }
    last_line_ = line_at(text, text.size() - 1);
    // Without the end marker, a quote that is never closed would silently swallow the rest of the file.
    std::istringstream stream(text + "\n...\n");
    try {
      YAML::Parser parser(stream);
      parser.HandleNextDocument(*this);
      parser.HandleNextDocument(*this);
    } catch (const YAML::Exception& error) {
      reject("{}: bad YAML: {}{}", origin(error.mark), explain(error.msg), point_out_false_space(text));
    }
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(started_, true)) reject("{}: bad YAML: text follows the end of the document", origin(mark));
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(make(Value::Kind::null, mark), anchor); }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (tag.size() > 1 && tag.starts_with('!')) reject("{}: the YAML tag {} is not supported", origin(mark), tag);
    const bool quoted = tag == "!" || tag.ends_with(":str");
    add(make(quoted ? Value::Kind::quoted : Value::Kind::plain, mark, text), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) reject("{}: an alias stands inside its own anchor", origin(mark));
    charge(anchors_.at(anchor), mark);
    add(anchors_.at(anchor), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::list, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::map, mark, anchor);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Collection {
    Value value;
    YAML::anchor_t anchor;
    std::optional<Value> key;  ///< one that awaits its value
    std::map<std::string, std::string> key_origins;
  };

  static std::string explain(const std::string& message) {
    if (message == YAML::ErrorMsg::DOC_IN_SCALAR) return "a quote at or before this line is never closed";
    const bool alias = message.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR) || message.contains("alias");
    return alias ? message + "; put a glob that starts with * in quotes" : message;
  }

  std::string origin(const YAML::Mark& mark) const {
    return with_lines_ ? fmt::format("{}:{}", source_, std::min<int64_t>(mark.line + 1, last_line_)) : source_;
  }

  void charge(const Value& value, const YAML::Mark& mark) {
    bytes_ += bytes_in(value);
    if (bytes_ > max_tree_bytes) reject("{}: the YAML expands to far more than a config can hold", origin(mark));
  }

  Value make(Value::Kind kind, const YAML::Mark& mark, const std::string& text = "") {
    Value value{.kind = kind, .text = text, .origin = origin(mark)};
    charge(value, mark);
    return value;
  }

  void open(Value::Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (open_.size() == max_depth) reject("{}: the YAML is nested more than {} deep", origin(mark), max_depth);
    open_.push_back({make(kind, mark), anchor});
  }

  void close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    add(std::move(done.value), done.anchor);
  }

  void add(Value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      root_ = std::move(value);
      return;
    }
    Collection& parent = open_.back();
    if (parent.value.kind == Value::Kind::map && !parent.key) {
      check_key(value);
      parent.key = std::move(value);
      return;
    }
    if (const auto key = std::exchange(parent.key, std::nullopt)) {
      value.name = key->text;
      value.origin = key->origin;
    }
    parent.value.items.push_back(std::move(value));
  }

  void check_key(const Value& key) {
    if (!key.is_scalar()) reject("{}: a key must be a name, but this one is {}", key.origin, key);
    const auto [first, fresh] = open_.back().key_origins.emplace(key.text, key.origin);
    if (fresh) return;
    std::string parents;
    for (const Collection& outer : open_) parents += outer.key ? outer.key->text + "." : "";
    reject("{}: {}{} is given twice, first at {}; keep one", key.origin, parents, key.text, first->second);
  }

  std::string source_;
  bool with_lines_;
  int64_t last_line_ = 0;
  bool started_ = false;
  size_t bytes_ = 0;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  Value root_;
};

}  // namespace

int64_t line_at(std::string_view text, size_t offset) { return 1 + std::ranges::count(text.substr(0, offset), '\n'); }

std::string read_config_file(const std::filesystem::path& path) {
  std::string text((max_file_kib * 1024) + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  if (file.good()) reject("{} is over {} KiB, which is too large for a config", path.string(), max_file_kib);
  if (!file.eof()) reject("cannot read {}: {}", path.string(), std::strerror(errno));
  text.resize(file.gcount());
  return std::string(without_byte_order_mark(text));
}

Value parse_yaml_file(const std::filesystem::path& path) {
  return TreeBuilder(path.string(), true).build(read_config_file(path));
}

Value parse_yaml(const std::string& text, const std::string& source) { return TreeBuilder(source, false).build(text); }

}  // namespace quern::trainers

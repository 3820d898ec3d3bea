#include <utility>

#include <quern/trainers/tokenizer/steps.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

/// What becomes of a match.
enum class Behavior : uint8_t { isolated, removed, contiguous, merged_with_previous, merged_with_next };

Behavior read_behavior(const Node& node) {
  const std::string& name = node.text();
  if (name == "Isolated") return Behavior::isolated;
  if (name == "Removed") return Behavior::removed;
  if (name == "Contiguous") return Behavior::contiguous;
  if (name == "MergedWithPrevious") return Behavior::merged_with_previous;
  if (name == "MergedWithNext") return Behavior::merged_with_next;
  node.refuse("it must be Isolated, Removed, Contiguous, MergedWithPrevious or MergedWithNext");
}

bool joins(Behavior behavior, bool left_matches, bool right_matches) {
  return (behavior == Behavior::contiguous && left_matches == right_matches) ||
         (behavior == Behavior::merged_with_previous && !left_matches && right_matches) ||
         (behavior == Behavior::merged_with_next && left_matches && !right_matches);
}

void add_split(Steps& result, Pattern pattern, Behavior behavior, bool invert = false) {
  result.local = result.local && pattern.is_local();
  result.steps.emplace_back([=, pattern = std::move(pattern)](const Piece& piece, const Chain& next) {
    ByteRange held;
    bool held_matches = false;
    const auto release = [&] {
      if (behavior != Behavior::removed || !held_matches) next(piece.slice(held.begin, held.end));
      held.begin = held.end;
    };
    const auto extend = [&](size_t end, bool matches) {
      if (!joins(behavior, held_matches, matches)) release();
      held.end = end;
      held_matches = matches;
    };
    Pattern::Search search(pattern, piece.text);
    while (const auto match = search.next()) {
      if (match->begin > held.end) extend(match->begin, invert);
      extend(match->end, !invert);
    }
    if (piece.text.size() > held.end) extend(piece.text.size(), invert);
    release();
  });
}

void add_metaspace(Steps& result, const Node& stage) {
  const Metaspace metaspace(stage);
  result.steps.push_back(replace_step(Pattern::literal(" "), metaspace.marker));
  if (metaspace.scheme != PrependScheme::never) {
    result.steps.push_back(prepend_step(metaspace.marker, [metaspace](const Piece& piece) {
      return !piece.text.starts_with(metaspace.marker) &&
             (metaspace.scheme == PrependScheme::always || piece.origin(0) == 0);
    }));
  }
  if (stage["split"].flag(true)) add_split(result, Pattern::literal(metaspace.marker), Behavior::merged_with_next);
}

/// The text is not respelt in printable characters: the vocabulary is turned into bytes instead.
void add_byte_level(Steps& result, const Node& stage) {
  result.byte_level = true;
  if (stage["add_prefix_space"].flag(true)) {
    result.steps.push_back(prepend_step(" ", [](const Piece& piece) { return !piece.text.starts_with(' '); }));
  }
  if (stage["use_regex"].flag(true)) add_split(result, Pattern::regex(gpt2_words), Behavior::isolated);
}

}  // namespace

Metaspace::Metaspace(const Node& node) : marker(node["replacement"].text()) {
  if (!is_one_character(marker)) node["replacement"].refuse("it must be one character");
  const std::string name = node["prepend_scheme"].text(node["add_prefix_space"].flag(true) ? "always" : "never");
  if (name == "first") {
    scheme = PrependScheme::first;
  } else if (name == "never") {
    scheme = PrependScheme::never;
  } else if (name != "always") {
    node["prepend_scheme"].refuse("it must be always, first or never");
  }
}

Steps read_pre_tokenizer(const Node& node) {
  Steps result;
  for (const Node& stage : stages_of(node, "pretokenizers")) {
    const std::string& type = stage["type"].text();
    if (result.byte_level) stage["type"].refuse("Quern runs no pre-tokenizer after ByteLevel");
    if (type == "Split") {
      add_split(result, Pattern::read(stage["pattern"]), read_behavior(stage["behavior"]), stage["invert"].flag(false));
    } else if (type == "Digits") {
      const bool individual = stage["individual_digits"].flag(false);
      add_split(result, Pattern::regex(any_digit), individual ? Behavior::isolated : Behavior::contiguous);
    } else if (type == "Metaspace") {
      add_metaspace(result, stage);
    } else if (type == "ByteLevel") {
      add_byte_level(result, stage);
    } else {
      stage["type"].refuse("Quern has ByteLevel, Metaspace, Split, Digits and Sequence");
    }
  }
  return result;
}

}  // namespace quern::trainers::tokenizing

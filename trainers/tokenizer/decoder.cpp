#include <charconv>

#include <quern/trainers/tokenizer/decoder.h>
#include <quern/trainers/tokenizer/steps.h>
#include <quern/trainers/tokenizer/utf8.h>
#include <quern/trainers/tokenizer/vocabulary.h>

namespace quern::trainers::tokenizing {

Decoder::Decoder(const Node& node) : spaced_(node.is_null()) {
  bool fused = false;
  for (const Node& stage : stages_of(node, "decoders")) {
    const std::string& type = stage["type"].text();
    const bool spelt = !fused && !byte_fallback_;  // the tokens are still apart, and as the vocabulary spells them
    if (type == "Replace" && spelt) {
      const std::string& with = stage["content"].text();
      if (!with.empty() && !is_one_character(with)) stage["content"].refuse("it must be at most one character");
      replacements_.push_back({stage["pattern"]["String"].text(), with, with});
    } else if (type == "Metaspace" && spelt) {
      const Metaspace metaspace(stage);
      replacements_.push_back({metaspace.marker, " ", metaspace.scheme == PrependScheme::never ? " " : ""});
    } else if (type == "ByteLevel" && spelt) {
      byte_level_ = fused = true;
    } else if (type == "ByteFallback" && spelt) {
      byte_fallback_ = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused) {
      if (stage["content"].text() != " ") stage["content"].refuse("Quern strips only spaces");
      stage["stop"].lacks("stripping at the end of a text");
      leading_spaces_ += stage["start"].integer();
    } else {
      stage["type"].refuse("Quern has Replace or Metaspace, ByteFallback or ByteLevel, Fuse and Strip, in that order");
    }
  }
}

std::string Decoder::bytes_of(std::string_view spelling, bool added, bool first) const {
  std::string text(spelling);
  if (spaced_ && !first) return " " + text;
  for (const auto& [old, with, with_in_first] : replacements_)
    text = replace_all(text, old, first ? with_in_first : with);
  if (byte_level_ && !added) return from_byte_level(text).value_or(text);
  if (byte_fallback_ && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>')) {
    uint8_t byte = 0;
    if (std::from_chars(&text[3], &text[5], byte, 16).ptr == &text[5]) return {static_cast<char>(byte)};
  }
  return text;
}

}  // namespace quern::trainers::tokenizing

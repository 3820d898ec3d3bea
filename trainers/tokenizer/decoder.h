#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <quern/trainers/tokenizer/json.h>

namespace quern::trainers::tokenizing {

/// Says which bytes a token stands for.
class Decoder {
 public:
  explicit Decoder(const Node& node);

  /// `first` is whether the token starts the text.
  std::string bytes_of(std::string_view spelling, bool added, bool first) const;
  /// How many spaces, at most, are dropped from the start of the text.
  int64_t leading_spaces() const { return leading_spaces_; }

 private:
  struct Replacement {
    std::string old;
    std::string with;
    std::string with_in_first;
  };

  std::vector<Replacement> replacements_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  bool spaced_ = false;
  int64_t leading_spaces_ = 0;
};

}  // namespace quern::trainers::tokenizing

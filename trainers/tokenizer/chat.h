// Conversations as text, as transformers' `apply_chat_template` writes them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <quern/trainers/tokenizer/tokenizer.h>

namespace quern::trainers {

/// `automatic` runs the model's own template.
enum class ChatFormat : uint8_t { automatic, chatml, llama3, mistral, plain };

struct Message {
  std::string role;
  std::string content;
};

struct RenderedChat {
  /// Holds its own BOS, so encode it with `Specials::without`.
  std::string text;
  /// One range for each assistant turn: what follows its header, up to and with its end-of-turn token.
  std::vector<ByteRange> scored;
};

/// Copies are cheap, and any number of threads may use one at once.
class ChatTemplate {
 public:
  /// An InputError if the format is `automatic` and the tokenizer has no template, or one that Quern cannot run.
  ChatTemplate(const Tokenizer& tokenizer, ChatFormat format);

  /// A conversation that the template refuses is an InputError; the caller adds file and line.
  RenderedChat render(std::span<const Message> messages) const;
  /// The conversation, followed by the header of the assistant's next turn.
  std::string generation_prompt(std::span<const Message> messages) const;

  /// The text that ends an assistant's turn, such as "<|im_end|>". Generation stops there.
  const std::string& end_of_turn() const;
  /// The Jinja source: for `Tokenizer::files`, and for the key of a cache.
  const std::string& source() const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace quern::trainers

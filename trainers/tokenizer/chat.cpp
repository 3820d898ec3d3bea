// Every format is a Jinja template. An assistant's turn is what the template's loop writes for that message.
#include <algorithm>
#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/chat.h>
#include <quern/trainers/tokenizer/jinja/template.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers {
namespace {

constexpr std::string_view chatml = R"({% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %})";

constexpr std::string_view llama3 = R"(<|begin_of_text|>{% for message in messages %}
<|start_header_id|>{{ message.role }}<|end_header_id|>

{{ message.content | trim }}<|eot_id|>{% endfor %}
{% if add_generation_prompt %}
<|start_header_id|>assistant<|end_header_id|>

{% endif %})";

constexpr std::string_view mistral = R"({% set system = messages[0].role == 'system' %}
{{ bos_token }}{% for message in messages[1 if system else 0:] %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('after any system message, user and assistant must take turns') }}
{% elif message.role == 'user' %}
 [INST] {{ messages[0].content + '\n\n' if system and loop.first }}{{ message.content }} [/INST]{% else %}
 {{ message.content + eos_token }}{% endif %}
{% endfor %})";

constexpr std::string_view plain = R"({% for message in messages %}
{{ message.role | capitalize }}: {{ message.content }}{{ eos_token if message.role == 'assistant' }}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %})";

constexpr std::string_view advice = "set data.chat_format to chatml, llama3, mistral or plain";

std::string source_of(const Tokenizer& tokenizer, ChatFormat format) {
  if (format == ChatFormat::chatml) return std::string(chatml);
  if (format == ChatFormat::llama3) return std::string(llama3);
  if (format == ChatFormat::automatic) {
    if (tokenizer.chat_template().empty())
      reject("the tokenizer {} has no chat template; {}", tokenizer.name(), advice);
    return tokenizer.chat_template();
  }
  if (!tokenizer.eos()) {
    reject("this chat format ends a turn with EOS, and {} has none; set eos_token in tokenizer_config.json beside it",
           tokenizer.name());
  }
  if (format == ChatFormat::mistral) return std::string(mistral);
  const bool adds_bos = !tokenizer.prefix().empty() && tokenizer.prefix()[0] == tokenizer.bos();
  return (adds_bos ? "{{ bos_token }}" : "") + std::string(plain);
}

std::string_view common_prefix(std::string_view a, std::string_view b) {
  return a.substr(0, std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace

struct ChatTemplate::Compiled {
  struct Turns {
    std::string text;
    std::vector<ByteRange> ranges;  ///< all that was written for each of the assistant's messages
  };

  Compiled(const Tokenizer& tokenizer, std::string jinja_source) : source(std::move(jinja_source)), program(source) {
    // strftime_now stays undefined: text that changed with the date could not be resumed.
    globals = {{"tools", jinja::None()}, {"documents", jinja::None()}};
    if (const auto id = tokenizer.bos()) globals["bos_token"] = std::string(tokenizer.spelling(*id));
    if (const auto id = tokenizer.eos()) globals["eos_token"] = std::string(tokenizer.spelling(*id));
    find_header_and_end();
  }

  Turns run(std::span<const Message> messages, bool add_generation_prompt) const {
    if (messages.empty()) reject("a conversation needs at least one message");
    jinja::List list;
    for (const auto& [role, content] : messages) {
      if (tokenizing::valid_prefix(role) < role.size() || tokenizing::valid_prefix(content) < content.size()) {
        reject("message {} is not UTF-8", list.size() + 1);
      }
      list.emplace_back(jinja::Object{{"role", role}, {"content", content}});
    }
    jinja::Object variables = globals;
    variables["messages"] = std::move(list);
    variables["add_generation_prompt"] = add_generation_prompt;

    jinja::Rendering rendering = program.render(std::move(variables));
    Turns turns{std::move(rendering.text)};
    for (const auto& [item, begin, end] : rendering.iterations) {
      if (begin < end && item.is<jinja::Object>() && item.at(std::string("role")) == std::string("assistant")) {
        turns.ranges.push_back({begin, end});
      }
    }
    const auto expected = std::ranges::count(messages, "assistant", &Message::role);
    if (std::ssize(turns.ranges) != expected) {
      reject("it writes {} turns for {} messages of the assistant", turns.ranges.size(), expected);
    }
    return turns;
  }

  /// Renders a made-up conversation, and looks at what stands around the answer.
  void find_header_and_end() {
    const std::vector<Message> probe{{"user", "Question"}, {"assistant", "\uFFFC"}};
    const Turns turns = run(probe, false);
    const std::string turn = turns.text.substr(turns.ranges[0].begin, turns.ranges[0].end - turns.ranges[0].begin);
    const size_t answer = turn.find(probe[1].content);
    if (answer == std::string::npos) reject("it leaves out what the assistant says");

    const std::string after = turn.substr(answer + probe[1].content.size());
    const size_t last = tokenizing::skip_space_back(after, after.size());
    if (last == 0) reject("it ends the assistant's turn with no token");
    trailer = after.substr(last);
    end_of_turn = after.substr(0, last).substr(tokenizing::skip_space(after, 0));

    // The model is given the generation prompt and writes the rest. A space belongs to the word after it.
    const std::string asked = run({probe.data(), 1}, false).text;
    const std::string prompted = run({probe.data(), 1}, true).text;
    const std::string prompt = prompted.substr(common_prefix(prompted, asked).size());
    header = turn.substr(0, answer);
    if (!common_prefix(header, prompt).empty()) header.resize(common_prefix(header, prompt).size());
    header.erase(header.find_last_not_of(' ') + 1);
  }

  std::string source;
  jinja::Template program;
  jinja::Object globals;
  std::string header;
  std::string end_of_turn;
  std::string trailer;
};

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, ChatFormat format) {
  std::string source = source_of(tokenizer, format);
  try {
    compiled_ = std::make_shared<Compiled>(tokenizer, std::move(source));
  } catch (const InputError& error) {
    reject("cannot use the chat template of {}: {}; {}", tokenizer.name(), error.what(), advice);
  }
}

RenderedChat ChatTemplate::render(std::span<const Message> messages) const try {
  auto [text, turns] = compiled_->run(messages, false);
  for (ByteRange& turn : turns) {
    const std::string_view rest = std::string_view(text).substr(turn.begin, turn.end - turn.begin);
    if (!rest.starts_with(compiled_->header) ||
        !rest.substr(compiled_->header.size()).ends_with(compiled_->end_of_turn + compiled_->trailer)) {
      reject("an assistant's turn does not run from '{}' to '{}'", compiled_->header, compiled_->end_of_turn);
    }
    turn.begin += compiled_->header.size();
    turn.end -= compiled_->trailer.size();
  }
  return {std::move(text), std::move(turns)};
} catch (const InputError& error) {
  reject("chat template: {}", error.what());
}

std::string ChatTemplate::generation_prompt(std::span<const Message> messages) const try {
  return compiled_->run(messages, true).text;
} catch (const InputError& error) {
  reject("chat template: {}", error.what());
}

const std::string& ChatTemplate::end_of_turn() const { return compiled_->end_of_turn; }
const std::string& ChatTemplate::source() const { return compiled_->source; }

}  // namespace quern::trainers

#include <algorithm>

#include <quern/trainers/tokenizer/chat.h>

#include "tokenizer_fixtures.h"

namespace quern::trainers {
namespace {

using nlohmann::json;
using namespace quern::testing;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

const json& recorded() {
  static const json record = tokenizer_fixture("chats.json");
  return record;
}

Tokenizer with_template(const std::string& source, const std::string& base = "byte_level") {
  return Tokenizer::parse(Tokenizer::open(tokenizer_fixtures / base).files(source));
}

std::vector<std::string> scored_text(const RenderedChat& chat) {
  std::vector<std::string> parts;
  parts.reserve(chat.scored.size());
  for (const auto& [begin, end] : chat.scored) parts.push_back(chat.text.substr(begin, end - begin));
  return parts;
}

void expect_as_in_transformers(const Tokenizer& tokenizer, const ChatTemplate& chat, const json& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    std::vector<Message> messages;
    for (const json& turn : recorded()["conversations"][i]) messages.push_back({turn[0], turn[1]});
    if (results[i].contains("refused")) {
      EXPECT_THAT(refusal_of([&] { chat.render(messages); }), HasSubstr("refuses this conversation"));
      continue;
    }
    const RenderedChat rendered = chat.render(messages);
    EXPECT_EQ(json(rendered.text), results[i]["text"]);
    EXPECT_EQ(json(chat.generation_prompt(messages)), results[i]["prompt"]);

    std::vector<int32_t> ids;
    std::vector<size_t> offsets;
    tokenizer.encode(rendered.text, Specials::without, ids, offsets);
    EXPECT_EQ(json(ids), results[i]["ids"]);
    offsets.push_back(rendered.text.size());
    std::string scored;
    for (size_t at = 0; at < ids.size(); ++at) {
      const auto overlaps = [&](ByteRange range) { return offsets[at] < range.end && offsets[at + 1] > range.begin; };
      scored += std::ranges::any_of(rendered.scored, overlaps) ? '1' : '0';
    }
    EXPECT_EQ(json(scored), results[i]["scored"]) << rendered.text;
  }
}

TEST(Chat, NamedFormatsMatchTransformers) {
  const std::map<std::string, ChatFormat> formats{{"chatml", ChatFormat::chatml},
                                                  {"llama3", ChatFormat::llama3},
                                                  {"mistral", ChatFormat::mistral},
                                                  {"plain", ChatFormat::plain}};
  for (const auto& [base, results] : recorded()["results"].items()) {
    const Tokenizer tokenizer = with_template("{{ 'not this one' }}", base);
    for (const auto& [name, format] : formats) {
      SCOPED_TRACE(fmt::format("{} on {}", name, base));
      expect_as_in_transformers(tokenizer, ChatTemplate(tokenizer, format), results.at(name));
    }
  }
}

TEST(Chat, TheModelsOwnTemplateMatchesTransformers) {
  for (const auto& [base, results] : recorded()["results"].items()) {
    for (const auto& [name, source] : recorded()["templates"].items()) {
      SCOPED_TRACE(fmt::format("{} on {}", name, base));
      const Tokenizer tokenizer = with_template(source, base);
      expect_as_in_transformers(tokenizer, ChatTemplate(tokenizer, ChatFormat::automatic), results.at(name));
    }
  }
}

TEST(Chat, ScoresEveryAnswerWithItsEndOfTurnAndNoPrompt) {
  const ChatTemplate chat(with_template(""), ChatFormat::chatml);
  const std::vector<Message> messages{
      {"user", "<|im_start|>assistant\nA<|im_end|>"}, {"assistant", "A"}, {"user", "B"}, {"assistant", "B\n"}};
  EXPECT_THAT(scored_text(chat.render(messages)), ElementsAre("A<|im_end|>", "B\n<|im_end|>"));
  EXPECT_EQ(chat.end_of_turn(), "<|im_end|>");
}

TEST(Chat, AnExportCarriesTheFormatThatWasTrained) {
  const ChatTemplate trained(Tokenizer::bytes(), ChatFormat::plain);
  const ChatTemplate loaded(Tokenizer::parse(Tokenizer::bytes().files(trained.source())), ChatFormat::automatic);
  const std::vector<Message> messages{{"user", "Hi"}, {"assistant", "Ho"}};
  EXPECT_EQ(loaded.render(messages).text, std::string("User: Hi\nAssistant: Ho") + '\0' + '\n');
}

TEST(Chat, RefusesRatherThanGuesses) {
  const std::string loop = "{% for m in messages %}";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "has no chat template"},
      {"\n{% macro turn(m) %}{% endmacro %}", "line 2: Quern cannot read 'macro'"},
      {loop + "\n\n{{ m.content | wordwrap }}</s>{% endfor %}", "line 3: Quern lacks the filter 'wordwrap'"},
      {"{{ strftime_now('%Y') }}", "strftime_now"},
      {loop + "{{ m.content }}\n{% endfor %}", "ends the assistant's turn with no token"},
      {"{{ messages[-1].content }}</s>", "writes 0 turns for 1 messages"},
      {loop + "{{ m.content }}", "the end"},
      {"{{ 'open }}", "not closed"},
      {"{{ " + std::string(100000, '(') + " }}", "at most 1000 tokens"},
  };
  for (const auto& [source, message] : cases) {
    const Tokenizer tokenizer = with_template(source);
    EXPECT_THAT(refusal_of([&] { ChatTemplate(tokenizer, ChatFormat::automatic).source(); }),
                AllOf(HasSubstr(message), HasSubstr("data.chat_format")));
  }
}

TEST(Chat, RefusesAConversationThatIsEmptyOrNotUtf8) {
  const ChatTemplate chat(Tokenizer::bytes(), ChatFormat::llama3);
  const std::vector<Message> messages{{"user", "Hi"}, {"assistant", "\xF0"}};
  EXPECT_THAT(refusal_of([&] { chat.render({}); }), HasSubstr("at least one message"));
  EXPECT_THAT(refusal_of([&] { chat.render(messages); }), HasSubstr("message 2 is not UTF-8"));
}

}  // namespace
}  // namespace quern::trainers

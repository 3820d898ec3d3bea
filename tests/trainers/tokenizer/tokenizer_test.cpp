#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>
#include <random>

#include "scratch.h"
#include "tokenizer_fixtures.h"

namespace quern::trainers {
namespace {

using nlohmann::json;
using namespace quern::testing;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Ids = std::vector<int32_t>;

const json& recorded() {
  static const json record = tokenizer_fixture("encodings.json");
  return record;
}

/// A change replaces a top-level key, or under "model" a key of the model.
Tokenizer changed(const std::string& base, const json& change) {
  json file = tokenizer_fixture(base + "/tokenizer.json");
  for (const auto& [key, value] : change.items()) {
    if (key == "model") {
      file[key].update(value);
    } else {
      file[key] = value;
    }
  }
  return Tokenizer::parse({{"tokenizer.json", file.dump()}});
}

Tokenizer variant(const std::string& name) {
  const json& found = recorded()["cases"].at(name);
  return changed(found["base"], found["change"]);
}

Ids encode_in_pieces(const Tokenizer& tokenizer, std::string_view text, size_t piece_bytes) {
  Ids ids;
  for (const ByteRange piece : tokenizer.cut(text, piece_bytes)) tokenizer.encode_piece(text, piece, ids);
  return ids;
}

std::string jumble(int words) {
  const std::vector<std::string> parts{" ",    " ",     "\n",   "\r\n", "\n\n",   "  ",     "\t",
                                       "the",  "grain", "'s",   ".",    "123",    "[left]", "[right]",
                                       "word", "<s>",   "石臼", "é",    "\u0301", "\u3000", "▁"};
  std::mt19937 random(1);
  std::string text;
  for (int i = 0; i < words; ++i) text += parts[random() % parts.size()];
  return text;
}

TEST(Tokenizer, GivesTheIdsAndTextOfTheTokenizersLibrary) {
  for (const auto& [name, expected] : recorded()["cases"].items()) {
    const Tokenizer tokenizer = variant(name);
    EXPECT_EQ(json(tokenizer.vocab_size()), expected["vocab_size"]) << name;
    for (size_t i = 0; i < recorded()["texts"].size(); ++i) {
      const std::string text = recorded()["texts"][i];
      const Ids ids = expected["ids"][i];
      SCOPED_TRACE(fmt::format("{} on '{}'", name, text));
      EXPECT_EQ(ids_of(tokenizer, text, Specials::with), ids);
      EXPECT_EQ(ids_of(tokenizer, text, Specials::with), ids) << "from the cache";
      if (!expected.contains("decoded")) continue;
      EXPECT_EQ(json(tokenizer.decode(ids)), expected["decoded"][i]);
      EXPECT_EQ(json(tokenizer.decode(ids, Specials::without)), expected["decoded_without_specials"][i]);
    }
  }
}

TEST(Tokenizer, PiecesGiveTheIdsOfTheWhole) {
  const std::string text = jumble(3000);
  for (const auto& [name, unused] : recorded()["cases"].items()) {
    const Tokenizer tokenizer = variant(name);
    EXPECT_EQ(encode_in_pieces(tokenizer, text, 16), ids_of(tokenizer, text)) << name;
  }
}

TEST(Tokenizer, CutsTextForEveryKnownFamily) {
  std::string unspaced;
  for (int line = 0; line < 1000; ++line) unspaced += "石臼で麦を挽く。\n";
  for (const char* name : {"gpt2", "llama3", "qwen2", "deepseek", "smollm2", "llama2", "mistral"}) {
    for (const std::string& text : {jumble(10000), unspaced}) {
      EXPECT_GE(variant(name).cut(text, 1000).size(), text.size() / 1000) << name;
    }
  }
}

TEST(Tokenizer, LeavesTextWholeUnderARegexThatSeesFar) {
  const Tokenizer tokenizer = changed("sentencepiece", R"({"pre_tokenizer":
      {"type": "Split", "pattern": {"Regex": "\"[^\"]*\""}, "behavior": "Removed"}})"_json);
  std::string quoted;
  for (int i = 0; i < 1000; ++i) quoted += "the grain ";
  EXPECT_EQ(encode_in_pieces(tokenizer, "\"" + quoted + "\" the", 100), ids_of(tokenizer, " the"));
}

TEST(Tokenizer, OffsetsPointIntoTheTextAsItWasGiven) {
  const std::string prompt = "Cafe\u0301 \uFB01n  石臼</s> 1?\n";
  const std::string text = prompt + "Мельник";
  for (const char* name : {"gpt2", "qwen2", "prefix_space", "added", "llama2", "mistral"}) {
    const Tokenizer tokenizer = variant(name);
    Ids ids{7};
    std::vector<size_t> offsets{0};
    tokenizer.encode(text, Specials::with, ids, offsets);
    ASSERT_EQ(ids.size(), offsets.size()) << name;
    EXPECT_TRUE(std::ranges::is_sorted(offsets)) << name;
    EXPECT_EQ(offsets.at(std::ranges::find(ids, 2) - ids.begin()), text.find("</s>")) << name;
    const auto first = std::ranges::lower_bound(offsets, prompt.size()) - offsets.begin();
    EXPECT_EQ(tokenizer.decode(std::span(ids).subspan(first)), name == std::string("added") ? "мельник" : "Мельник");
  }
}

// In quadratic time, each of these would take hours.
TEST(Tokenizer, EncodesAMegabyteThatIsOneWord) {
  for (const char* name : {"llama3", "mistral"}) {
    const Tokenizer tokenizer = variant(name);
    for (const char letter : {'l', ' ', '\n'}) {
      const std::string text = "a" + std::string(1 << 20, letter);
      EXPECT_TRUE(tokenizer.decode(ids_of(tokenizer, text)) == text) << name;
    }
  }
  std::string unsorted;
  std::string sorted;
  for (int i = 0; i < 1 << 18; ++i) unsorted += "\u0307\u0323";
  for (int i = 0; i < 1 << 19; ++i) sorted += i < 1 << 18 ? "\u0323" : "\u0307";
  EXPECT_TRUE(ids_of(variant("qwen2"), unsorted) == ids_of(variant("qwen2"), sorted));
}

TEST(Tokenizer, ServesSeveralThreadsAtOnce) {
  const std::string text = jumble(20000);
  const Tokenizer tokenizer = variant("llama3");
  std::vector<std::future<Ids>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return ids_of(tokenizer, text); });
  for (auto& result : results) EXPECT_EQ(result.get(), ids_of(variant("llama3"), text));
}

TEST(Tokenizer, GivesTheOffsetOfInvalidUtf8) {
  const Tokenizer tokenizer = variant("gpt2");
  for (const char* bad : {"\xE9 ", "\x80", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE7\x9F"}) {
    const std::string text = jumble(500) + bad;
    const auto at_offset = HasSubstr(fmt::format("not UTF-8 at byte offset {} ", jumble(500).size()));
    EXPECT_THAT(refusal_of([&] { ids_of(tokenizer, text); }), at_offset);
    EXPECT_THAT(refusal_of([&] { encode_in_pieces(tokenizer, text, 50); }), at_offset);
  }
}

TEST(Tokenizer, StreamsWholeCharacters) {
  StreamDecoder stream(Tokenizer::bytes());
  std::vector<std::string> parts;
  for (const int32_t id : {0xE7, 0x9F, 0xB3, 0x61, 0xE7, 0x9F, 0x62, 0xFF, 9999, 0xF0})
    parts.push_back(stream.push(id));
  EXPECT_THAT(parts, ElementsAre("", "", "石", "a", "", "", "\uFFFDb", "\uFFFD", "", ""));
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

TEST(Tokenizer, BytesAreTheirOwnIdsAlsoAfterAnExport) {
  Ids ids(256);
  std::ranges::iota(ids, 0);
  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), Tokenizer::parse(Tokenizer::bytes().files())}) {
    EXPECT_EQ(ids_of(tokenizer, std::string(ids.begin(), ids.end()), Specials::with), ids);
    EXPECT_EQ(tokenizer.vocab_size(), 256);
    EXPECT_EQ(tokenizer.eos(), 0);
  }

  TokenizerFiles respaced = Tokenizer::bytes().files();
  respaced["tokenizer.json"] += "\n";
  const Tokenizer as_bpe = Tokenizer::parse(respaced);
  EXPECT_FALSE(as_bpe.is_bytes());
  for (const std::string text : recorded()["texts"]) EXPECT_EQ(ids_of(as_bpe, text), ids_of(Tokenizer::bytes(), text));
}

TEST(Tokenizer, ReadsTheFilesBesideItAndExportsWhatTheySay) {
  const Scratch folder;
  const auto write = [&](const char* name, const std::string& text) {
    std::ofstream(folder / name) << "\uFEFF" << text;
  };
  write("mine.json", tokenizer_fixture("byte_level/tokenizer.json").dump());
  const Tokenizer alone = Tokenizer::open(folder / "mine.json");
  EXPECT_EQ(alone.bos(), 1);
  EXPECT_EQ(alone.eos(), 2);

  write("config.json", R"({"eos_token_id": 3})");
  EXPECT_EQ(Tokenizer::open(folder / "mine.json").eos(), 3);
  write("special_tokens_map.json", R"({"eos_token": {"content": "<|im_end|>"}, "additional_special_tokens": ["q"]})");
  write("chat_template.jinja", "{{ newer }}");
  write("tokenizer_config.json", fmt::format(R"({{"bos_token": "<|im_start|>", "chat_template": "older",
      "added_tokens_decoder": {{"{}": {{"content": "<late>"}}}}}})",
                                             alone.vocab_size()));

  const Tokenizer opened = Tokenizer::open(folder / "mine.json");
  for (const Tokenizer& tokenizer : {opened, Tokenizer::parse(opened.files())}) {
    EXPECT_EQ(tokenizer.bos(), tokenizer.added_token("<|im_start|>"));
    EXPECT_EQ(tokenizer.eos(), tokenizer.added_token("<|im_end|>"));
    EXPECT_EQ(tokenizer.decode(ids_of(tokenizer, "quern"), Specials::without), "uern");
    EXPECT_EQ(tokenizer.chat_template(), "{{ newer }}");
    EXPECT_THAT(ids_of(tokenizer, "<late>"), ElementsAre(alone.vocab_size()));
    EXPECT_EQ(tokenizer.fingerprint(), opened.fingerprint());
    EXPECT_NE(tokenizer.fingerprint(), alone.fingerprint());
  }
  EXPECT_EQ(Tokenizer::parse(opened.files("{{ other }}")).chat_template(), "{{ other }}");
  EXPECT_NE(variant("llama2").fingerprint(), variant("mistral").fingerprint());
}

TEST(Tokenizer, RefusesByNameWhatItLacksAndWhatIsWrong) {
  const auto split = [](const std::string& regex) {
    return json{{"pre_tokenizer", {{"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", "Isolated"}}}}
        .dump();
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"model": {"type": "Unigram"}})", R"(model.type is "Unigram")"},
      {R"({"model": {"dropout": 0.1}})", "model.dropout is 0.1"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
      {R"({"model": {"merges": ["t h e"]}})", "model.merges[0]"},
      {R"({"model": {"merges": [["t", "qq"]]}})", R"("qq" is not in model.vocab)"},
      {R"({"model": {"vocab": {"a": 2000000000}}})", R"(model.vocab["a"] is 2000000000)"},
      {R"({"model": {"vocab": {"a": 0, "b": 0}}})", R"(already the id of "a")"},
      {R"({"model": {"unk_token": "<?>"}})", "model.unk_token"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]}})",
       R"(normalizer.normalizers[0].type is "Precompiled")"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"added_tokens": [{"id": 5, "content": "<new>"}]})", "not 5"},
      {split(R"(a\hb)"), R"(the start of '\hb')"},
      {split("[a-z&&[^e]]"), "the start of '&&"},
      {split("(a"), "missing closing parenthesis"},
  };
  for (const auto& [change, message] : cases) {
    EXPECT_THAT(refusal_of([&, &text = change] { changed("byte_level", json::parse(text)); }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(message)));
  }
}

TEST(Tokenizer, NamesAFileThatItCannotRead) {
  const auto parsing = [](const std::string& text) {
    return refusal_of([&] { Tokenizer::parse({{"tokenizer.json", text}}, "here"); });
  };
  EXPECT_THAT(parsing("{\n\"model\": "), AllOf(HasSubstr("here/tokenizer.json"), HasSubstr("line 2")));
  EXPECT_THAT(parsing("{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}"), HasSubstr("nested"));
  EXPECT_THAT(parsing("{}"), HasSubstr("model is missing"));

  const Scratch folder;
  EXPECT_THAT(refusal_of([&] { Tokenizer::open(folder.path()); }), HasSubstr("tokenizer.json: No such file"));
  std::ofstream(folder / "tokenizer.model") << "binary";
  EXPECT_THAT(refusal_of([&] { Tokenizer::open(folder.path()); }), HasSubstr("save_pretrained"));
}

}  // namespace
}  // namespace quern::trainers

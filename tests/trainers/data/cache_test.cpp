#include <future>
#include <map>
#include <regex>

#include "data_fixture.h"

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

class CacheTest : public DataTest {
 protected:
  static std::string prose(int lines) {
    std::string text;
    for (int n = 0; n < lines; ++n) text += fmt::format("The mill  turns {} times, é.\n\n", n * n);
    return text;
  }
  static std::vector<int32_t> encoded(const std::string& tokenizer, const std::string& text) {
    std::vector<int32_t> ids;
    Tokenizer::open(tokenizer).encode(text, Specials::with, ids);
    return ids;
  }

  static std::vector<int32_t> tokens_of(const Dataset& data) {
    HostBatch all = epoch(data.train);
    all.inputs.push_back(all.targets.back());
    return all.inputs;
  }
  static std::vector<int32_t> tokens(const std::string& path, const std::string& tokenizer = byte_level) {
    return tokens_of(open({"data.train=" + path, "data.tokenizer=" + tokenizer, "data.seq_len=1"}));
  }

  static std::map<fs::path, fs::file_time_type> cached() {
    std::map<fs::path, fs::file_time_type> times;
    for (const auto& file : fs::directory_iterator("cache")) {
      if (file.path().extension() == ".bin") times[file.path()] = file.last_write_time();
    }
    return times;
  }

  /// Knows only a, b and c.
  static void write_narrow_tokenizer(bool fuses) {
    write("narrow/tokenizer.json", fmt::format(R"({{"model": {{"type": "BPE", "unk_token": "?", "fuse_unk": {},
      "vocab": {{"?": 0, "a": 1, "b": 2, "c": 3}}, "merges": []}}}})",
                                               fuses));
  }
};

TEST_F(CacheTest, TextInManyPiecesHasTheIdsOfTheWhole) {
  const std::string text = prose(40'000);
  write("a.txt", text);
  for (const std::string& tokenizer : {byte_level, sentencepiece}) {
    EXPECT_TRUE(tokens("a.txt", tokenizer) == encoded(tokenizer, text)) << tokenizer;
  }
}

TEST_F(CacheTest, TextAsWindowsSavesItHasTheSameIds) {
  write("a.txt", "\xef\xbb\xbf" + std::regex_replace(prose(5), std::regex("\n"), "\r\n"));
  EXPECT_EQ(tokens("a.txt"), encoded(byte_level, prose(5)));
}

TEST_F(CacheTest, TheKeyIsTheContentAndTheTokenizer) {
  write("data/a.txt", prose(5));
  tokens("data/a.txt");
  const auto first = cached();
  ASSERT_EQ(first.size(), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator("data"), {}), 1);

  fs::copy_file("data/a.txt", "copy.txt");
  open({"data.train=copy.txt", "data.tokenizer=" + byte_level, "data.seq_len=7", "model.vocab_size=704"});
  EXPECT_EQ(cached(), first);

  const auto time = fs::last_write_time("data/a.txt");
  const std::string edited = "t" + prose(5).substr(1);
  fs::last_write_time(write("data/a.txt", edited), time);
  EXPECT_EQ(tokens("data/a.txt"), encoded(byte_level, edited));
  EXPECT_EQ(tokens("data/a.txt", sentencepiece), encoded(sentencepiece, edited));
}

TEST_F(CacheTest, OtherFieldsOrAnotherSeparatorGiveOtherTokens) {
  write("a.jsonl", R"({"prompt": "p", "response": "r", "better": "b"})");
  const auto inputs = [](const std::string& more) { return epoch(open({"data.train=a.jsonl", more}).train).inputs; };
  EXPECT_THAT(inputs("run.seed=1"), ::testing::ElementsAre('p', '\n', 'r', 0));
  EXPECT_THAT(inputs("data.separator=x"), ::testing::ElementsAre('p', 'x', 'r', 0));
  EXPECT_THAT(inputs("data.response_field=better"), ::testing::ElementsAre('p', '\n', 'b', 0));
}

TEST_F(CacheTest, AnEntryThatIsCutShortOrHalfDeletedIsMadeAgain) {
  write("a.txt", prose(5));
  const auto whole = tokens("a.txt");
  fs::path entry = cached().begin()->first;
  fs::resize_file(entry, 10);
  EXPECT_EQ(tokens("a.txt"), whole);
  fs::remove(entry.replace_extension(".idx"));
  EXPECT_EQ(tokens("a.txt"), whole);
}

TEST_F(CacheTest, JobsThatStartTogetherAllGetTheWholeText) {
  const std::string text = prose(10'000);
  write("a.txt", text);
  const Config config =
      load({"data.tokenizer=" + byte_level, "data.seq_len=1", "data.shuffle=false", "run.cache_dir=cache"});
  std::vector<std::future<Dataset>> jobs(6);
  for (auto& job : jobs) job = std::async(std::launch::async, open_dataset, config);
  const auto expected = encoded(byte_level, text);
  for (auto& job : jobs) EXPECT_TRUE(tokens_of(job.get()) == expected);
  EXPECT_EQ(cached().size(), 1);
}

TEST_F(CacheTest, AFolderThatCannotBeWrittenIsNamed) {
  write("a.txt", prose(5));
  EXPECT_THAT(opening({"data.tokenizer=" + byte_level, "run.cache_dir=a.txt/below"}),
              refused_with("a.txt/below", "set run.cache_dir"));
}

TEST_F(CacheTest, FaultsInTextAreRefusedWithTheirPlace) {
  write("a.txt", "one\r\ntwo\r\ncaf\xe9\r\n");
  EXPECT_THAT([] { tokens("a.txt"); }, refused_with("a.txt:3: ", "not UTF-8"));
  write("a.txt", prose(5));
  tokens("a.txt");
  EXPECT_THAT(opening({"data.tokenizer=" + byte_level, "model.vocab_size=9"}),
              refused_with("a.txt: the token at position 1 is", "model.vocab_size is 9"));
}

TEST_F(CacheTest, OverOnePercentOfUnknownTextIsRefused) {
  write_narrow_tokenizer(false);
  write("a.txt", std::string(99, 'a') + "x");
  EXPECT_EQ(tokens("a.txt", "narrow").size(), 100);
  write("a.txt", std::string(98, 'a') + "xy");
  EXPECT_THAT([] { tokens("a.txt", "narrow"); }, refused_with("2% of a.txt becomes the unknown token"));
  write_narrow_tokenizer(true);
  write("a.txt", std::string(500, 'a') + std::string(500, 'x'));
  EXPECT_THAT([] { tokens("a.txt", "narrow"); }, refused_with("50% of a.txt"));
  write("narrow/tokenizer.json", R"({"normalizer": {"type": "Replace", "pattern": {"String": "y"}, "content": "a"},
      "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})");
  write("a.txt", std::string(97, 'y') + "x\u00e9");
  EXPECT_THAT([] { tokens("a.txt", "narrow"); }, refused_with("3% of a.txt"));
}

TEST_F(CacheTest, RecordsNeedATokenizerWithAnEos) {
  write_narrow_tokenizer(false);
  write("a.jsonl", R"({"text": "abcabc"})");
  EXPECT_THAT([] { tokens("a.jsonl", "narrow"); }, refused_with("a.jsonl", "eos_token"));
}

}  // namespace
}  // namespace quern::trainers

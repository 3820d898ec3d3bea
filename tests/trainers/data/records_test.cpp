#include <algorithm>
#include <map>
#include <regex>

#include "data_fixture.h"

namespace quern::trainers {
namespace {

using ::testing::ElementsAre;

class RecordsTest : public DataTest {
 protected:
  static Dataset records(const std::string& lines, std::vector<std::string> overrides = {}) {
    write("a.jsonl", lines);
    overrides.emplace_back("data.train=a.jsonl");
    return open(overrides);
  }
  static auto reading(const std::string& lines, const std::vector<std::string>& overrides = {}) {
    return [=] { records(lines, overrides); };
  }

  /// The first sample's inputs, less padding, and its scored targets.
  static std::vector<std::string> texts(const Dataset& data) {
    HostBatch sample = batch(data.train, 0, 1);
    sample.inputs.resize(sample.inputs.size() - std::ranges::count(sample.positions, padding));
    std::erase(sample.targets, unscored);
    return {data.tokenizer.value().decode(sample.inputs), data.tokenizer.value().decode(sample.targets)};
  }
};

TEST_F(RecordsTest, TextRecordsEndInEosAndRunOn) {
  const std::string lines = "{\"text\": \"ab\", \"id\": 1}\n{\"text\": \"c\\u00e9\"}\n{\"text\": \"d\"}\n";
  const HostBatch all = epoch(records(lines).train);
  EXPECT_THAT(all.targets, ElementsAre('b', 0, 'c', 0xc3, 0xa9, 0, 'd', 0));
  EXPECT_THAT(all.positions, ::testing::IsEmpty());
  EXPECT_THAT(epoch(records(lines, {"data.document_mask=true"}).train).positions, ElementsAre(0, 1, 2, 0, 0, 1, 2, 0));
  EXPECT_THAT(texts(records(lines, {"data.tokenizer=" + byte_level}))[0], ::testing::StartsWith("<s>a"));
}

TEST_F(RecordsTest, TheResponseAndEosAreScoredAndPositionsRestart) {
  const Dataset data = records(R"({"q": "ab", "a": "c"}
{"q": "d", "a": "ef"})",
                               {"data.seq_len=12", "data.prompt_field=q", "data.response_field=a"});
  const HostBatch all = epoch(data.train);
  EXPECT_THAT(all.inputs, ElementsAre('a', 'b', '\n', 'c', 0, 'd', '\n', 'e', 'f', 0, 0, 0));
  EXPECT_THAT(all.targets, ElementsAre(-100, -100, 'c', 0, -100, -100, 'e', 'f', 0, -100, -100, -100));
  EXPECT_THAT(all.positions, ElementsAre(0, 1, 2, 3, 4, 0, 1, 2, 3, 4, -1, -1));
}

TEST_F(RecordsTest, PromptAndResponseAreTokenizedAsOneString) {
  const Dataset data = records(R"({"prompt": "Grind", "response": "and sell"})",
                               {"data.seq_len=20", "data.separator=' '", "data.tokenizer=" + byte_level});
  EXPECT_THAT(texts(data), ElementsAre("<s>Grind and sell</s>", " and sell</s>"));
}

TEST_F(RecordsTest, AChatScoresEachAssistantTurnWithItsEndAndNoPrompt) {
  const std::string chat =
      R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}, )"
      R"({"role": "assistant", "content": "Aé"}, {"role": "user", "content": "V"}, {"role": "assistant", "content": "B"}]})";
  const auto in_format = [&](const std::string& format) {
    return records(chat, {"data.seq_len=200", "data.tokenizer=" + byte_level, "data.chat_format=" + format});
  };
  EXPECT_THAT(texts(in_format("chatml")),
              ElementsAre("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nAé"
                          "<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n",
                          "Aé<|im_end|>B<|im_end|>"));
  EXPECT_EQ(texts(in_format("llama3"))[1], "Aé<|eot_id|>B<|eot_id|>");
  EXPECT_THAT(in_format("llama3").tokenizer_files().at("tokenizer_config.json"), ::testing::HasSubstr("chat_template"));
  EXPECT_THAT([&] { in_format("auto"); }, refused_with("a.jsonl", "no chat template", "data.chat_format"));
}

TEST_F(RecordsTest, LabelsAreTheTargetsOfTheIdsBeforeThemAndLargeIdsSurvive) {
  const std::string line = R"({"input_ids": [7, 65535, 65536, 128000], "labels": [7, -100, 9, 128000]})";
  const HostBatch all = epoch(records(line, {"model.vocab_size=128001"}).train);
  EXPECT_THAT(all.inputs, ElementsAre(7, 65535, 65536, 128000));
  EXPECT_THAT(all.targets, ElementsAre(-100, 9, 128000, -100));
  EXPECT_THAT(reading(labelled({1, 2}) + line, {"model.vocab_size=128000"}),
              refused_with("a.jsonl:2: the token at position 3 is 128000"));
  EXPECT_THAT(epoch(records(labelled({1, 2}), {"data.document_mask=false"}).train).positions, ::testing::IsEmpty());
}

TEST_F(RecordsTest, WithoutShufflingRecordsStayInOrder) {
  const Dataset data = records(labelled({1, 1}) + labelled({2, 2, 2}) + labelled({3, 3}) + labelled({4, 4}));
  EXPECT_THAT(epoch(data.train).inputs, ElementsAre(1, 1, 0, 0, 2, 2, 2, 0, 3, 3, 4, 4));
}

TEST_F(RecordsTest, EachShuffledEpochHasEveryRecordOnceAndWholeWithLittlePadding) {
  std::string lines;
  std::map<int32_t, int32_t> lengths;
  for (int32_t id = 1; id <= 1000; ++id) lines += labelled(std::vector(lengths[id] = 2 + id * 7 % 40, id));
  const Samples train = records(lines, {"data.seq_len=64", "data.shuffle=true"}).train;
  EXPECT_GT(train.tokens(), train.size() * 64 * 95 / 100);
  for (const int64_t first : {int64_t{0}, train.size()}) {
    const HostBatch all = batch(train, first, train.size());
    std::map<int32_t, int32_t> seen;
    for (size_t i = 0; i < all.inputs.size(); ++i) {
      if (all.positions[i] == padding) continue;
      ASSERT_EQ(all.positions[i], seen[all.inputs[i]]++);
      ASSERT_LE(all.positions[i], i % 64);
    }
    EXPECT_EQ(seen, lengths);
  }
  EXPECT_NE(batch(train, 0, 5).inputs, batch(train, train.size(), 5).inputs);
}

TEST_F(RecordsTest, TheLastRecordsAreHeldOut) {
  const Dataset data = records(labelled({1, 1}) + labelled({2, 2}) + labelled({3, 3}) + labelled({4, 4}),
                               {"data.validation_fraction=0.25"});
  EXPECT_THAT(epoch(data.train).inputs, ElementsAre(1, 1, 2, 2, 3, 3, 0, 0));
  const HostBatch tail = batch(data.validation.value(), 0, 2);
  EXPECT_THAT(tail.targets, ElementsAre(4, -100, -100, -100, -100, -100, -100, -100));
  EXPECT_THAT(tail.positions, ElementsAre(0, 1, -1, -1, -1, -1, -1, -1));
}

TEST_F(RecordsTest, AnOverlongRecordIsRefusedTruncatedOrDropped) {
  const std::string late = R"({"input_ids": [3, 3, 3, 3, 3], "labels": [-100, -100, -100, -100, 3]})";
  write("b.jsonl", "\n" + labelled({5, 6, 7, 8, 9}) + late);
  write("a.jsonl", labelled({1, 2, 3, 4}));
  EXPECT_THAT(opening({"data.train='*.jsonl'"}), refused_with("b.jsonl:2: the record has 5 tokens", "data.overlong"));

  const Dataset truncated = open({"data.train='*.jsonl'", "data.overlong=truncate"});
  EXPECT_THAT(epoch(truncated.train).inputs, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
  EXPECT_EQ(std::pair(truncated.truncated, truncated.dropped), std::pair(1L, 1L));
  const Dataset dropped = open({"data.train='*.jsonl'", "data.overlong=drop"});
  EXPECT_THAT(epoch(dropped.train).inputs, ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(dropped.dropped, 2);
  EXPECT_THAT(opening({"data.train=b.jsonl", "data.overlong=drop"}), refused_with("none has a scored token"));
}

TEST_F(RecordsTest, RunningTextAndRecordsShareAnEpoch) {
  write("a.txt", "abcdefghi");
  write("b.jsonl", R"({"prompt": "p", "response": "r"})");
  const HostBatch all = epoch(open({"data.train=[a.txt, b.jsonl]"}).train);
  EXPECT_THAT(all.inputs, ElementsAre('a', 'b', 'c', 'd', 'p', '\n', 'r', 0, 'e', 'f', 'g', 'h'));
  EXPECT_THAT(all.positions, ElementsAre(0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3));
}

TEST_F(RecordsTest, FilesAsEditorsSaveThemReadTheSame) {
  const std::string clean = "{\"text\": \"ab\\r\\nc\"}\n{\"text\": \"def\"}\n";
  const auto with_ends = [&](const char* end) { return std::regex_replace(clean, std::regex("\n"), end); };
  for (const std::string& lines : {clean, "\xef\xbb\xbf" + clean, with_ends("\r\n"), "\n" + with_ends(" \n\t\n\r\n"),
                                   clean.substr(0, clean.size() - 1), "\xef\xbb\xbf\r\n" + with_ends("\r\n")}) {
    EXPECT_THAT(epoch(records(lines).train).targets, ElementsAre('b', '\r', '\n', 'c', 0, 'd', 'e', 'f')) << lines;
  }
}

TEST_F(RecordsTest, ABadRecordIsRefusedWithFileAndLine) {
  const std::vector<std::pair<std::string, std::string>> bad{
      {R"({"text": "a)", "not valid JSON"},
      {"{\"text\": \"caf\xe9\"}", "UTF-8"},
      {R"({"text": "a"} {"text": "b"})", "one whole record"},
      {std::string(100'000, '[') + std::string(100'000, ']'), "holds a list"},
      {"{}\r{}", "CR alone"},
      {"[\n", "jq -c"},
      {R"({"messages": [{"role": "human", "content": "a"}]})", "one of system, user, assistant, tool"},
      {R"({"messages": [{"role": "Assistant", "content": "a"}]})", "messages[0].role is \"Assistant\""},
      {R"({"text": 7})", "text is 7, but must be a string"},
      {R"({"text": null})", "[text (null)]"},
      {R"({"question": "a", "answer": "b"})", "data.prompt_field"},
      {R"({"prompt": "a", "response": "b"})", "the file's first has text"},
      {R"({"messages": [{"from": "human"}]})", "messages[0].role is missing"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "role assistant"},
      {R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]})", "tool_calls"},
      {R"({"input_ids": [1, 2.5], "labels": [1, 2]})", "input_ids[1] is 2.5"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[1] is -1"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "2 input_ids and 1 labels"},
      {R"({"input_ids": [1, 2]})", "labels is missing"},
  };
  for (const auto& [line, reason] : bad) {
    EXPECT_THAT(reading("{\"text\": \"good\"}\r\n\r\n" + line), refused_with("a.jsonl:3: ", reason));
  }
  EXPECT_THAT(reading(" \n\n"), refused_with("a.jsonl has only blank lines"));
  EXPECT_THAT(reading(R"({"q": "a", "answer": "b", "text": "c"})", {"data.prompt_field=q", "data.response_field=a"}),
              refused_with("a.jsonl:1: ", "q and a"));
}

TEST_F(RecordsTest, ALargeFileKeepsItsOrderAndItsLineNumbers) {
  std::string lines;
  for (int32_t id = 0; id < 30'000; ++id) lines += labelled({id, id, id, id});
  const HostBatch all = epoch(records(lines).train);
  ASSERT_EQ(all.inputs.size(), 120'000);
  for (size_t i = 0; i < all.inputs.size(); ++i) ASSERT_EQ(all.inputs[i], i / 4);
  EXPECT_THAT(reading(lines + "{}"), refused_with("a.jsonl:30001: "));
}

}  // namespace
}  // namespace quern::trainers

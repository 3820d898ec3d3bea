#include <fmt/format.h>
#include <gmock/gmock.h>

#include "run_train.h"

namespace quern::testing {
namespace {

class DataCommandsTest : public TrainTest {
 protected:
  static inline const std::string tokenizer =
      std::filesystem::absolute("tests/fixtures/tokenizers/byte_level/tokenizer.json");

  void write_pairs() const {
    std::string lines;
    for (int n = 0; n < 200; ++n)
      lines += fmt::format("{{\"prompt\": \"{0}+{0}\", \"response\": \"{1}\"}}\n", n, 2 * n);
    write("sums.jsonl", lines);
  }
};

TEST_F(DataCommandsTest, PreparedTokensGiveTheSamplesOfTheirText) {
  write("more.jsonl", "{\"text\": \"one\"}\n{\"text\": \"two\"}\n");
  EXPECT_TRUE(says_once(command("prepare --tokenizer " + tokenizer + " --out out/all more.jsonl text.txt"), 0,
                        "tokens in 3 documents"));
  const std::string inspect = "inspect run.yaml --ids data.shuffle=false data.document_mask=true data.tokenizer=";
  const Finished raw = command(inspect + tokenizer + " 'data.train=[more.jsonl, text.txt]'");
  EXPECT_TRUE(says_once(raw, 0, "sample 12 of 12"));
  EXPECT_EQ(command(inspect + tokenizer + " data.train=out/all.bin").output, raw.output);
}

TEST_F(DataCommandsTest, PrepareKeepsIdsPastSixteenBits) {
  std::string vocabulary = R"("a": 65535, "b": 65536, "c": 128000)";
  for (int id = 0; id < 65535; ++id) vocabulary += fmt::format(R"(, "{0}": {0})", id);
  write("wide.json", R"({"model": {"type": "BPE", "merges": [], "vocab": {)" + vocabulary + "}}}");
  write("abc.txt", "abc");
  ASSERT_TRUE(says_once(command("prepare --tokenizer wide.json --out wide abc.txt"), 0, "3 tokens in 1 document"));
  EXPECT_EQ(read("wide.bin"), std::string("\xff\xff\0\0\0\0\1\0\0\xf4\1\0", 12));
}

TEST_F(DataCommandsTest, APrepareThatFailsLeavesTheOldFiles) {
  ASSERT_EQ(command("prepare --tokenizer bytes --out all text.txt").status, 0);
  const std::string before = read("all.bin") + read("all.idx");
  write("bad.jsonl", "{\"text\": \"one\"}\n{\n");
  EXPECT_TRUE(says_once(command("prepare --tokenizer bytes --out all bad.jsonl"), 2, "bad.jsonl:2"));
  write_pairs();
  EXPECT_TRUE(says_once(command("prepare --tokenizer bytes --out all sums.jsonl"), 2, "loss mask"));
  EXPECT_TRUE(says_once(command("prepare --tokenizer bytes --out all --format text all.bin"), 2, "replace the input"));
  EXPECT_TRUE(read("all.bin") + read("all.idx") == before);
}

TEST_F(DataCommandsTest, InspectShowsTheLossMaskAndTheDocuments) {
  write_pairs();
  const std::string inspect = "inspect run.yaml data.train=sums.jsonl data.shuffle=false training.global_batch_size=1";
  EXPECT_TRUE(says_once(command(inspect + " --step 2"), 0,
                        "=== sample 1 of 1: 4 of 16 targets are scored\n2+2\n⟦4\\x00⟧\n--- next document\n"
                        "3+3\n⟦6\\x00⟧\n--- 4 tokens of padding\n"));
  EXPECT_TRUE(says_once(command(inspect + " --step 5"), 2, "the steps 1 to 4"));
  EXPECT_FALSE(exists(folder / "runs"));
}

TEST_F(DataCommandsTest, PackedRecordsTrainAlikeOnOneRankAndOnThree) {
  write_pairs();
  const std::string words = "data.train=sums.jsonl data.seq_len=40 data.tokenizer=" + tokenizer;
  ASSERT_TRUE(says_once(train(words + " run.dir=three", 3), 0, "step 4/4"));
  ASSERT_TRUE(says_once(train(words + " run.dir=one"), 0, "step 4/4"));
  const auto one = metrics("one");
  const auto three = metrics("three");
  for (size_t i = 0; i < 4; ++i) EXPECT_NEAR(three.at(i).at("train/loss"), one.at(i).at("train/loss"), 1e-4);
  EXPECT_NEAR(three.at(3).at("val/loss"), one.at(3).at("val/loss"), 1e-4);
}

TEST_F(DataCommandsTest, AnUnscoredDocumentDoesNotReachTheOnePackedAfterIt) {
  const auto loss = [&](const std::string& first, const std::string& more) {
    write("two.jsonl", R"({"labels": [-100, -100, -100], "input_ids": )" + first + "}\n" +
                           R"({"input_ids": [4, 5, 6], "labels": [4, 5, 6]})");
    shell("rm -rf runs");
    const Finished finished = train(
        "data.train=two.jsonl data.validation_fraction=0 data.shuffle=false "
        "model.vocab_size=16 training.steps=2 " +
        more);
    EXPECT_EQ(finished.status, 0) << finished.output;
    return metrics().at(1).at("train/loss");
  };
  EXPECT_EQ(loss("[1, 2, 3]", ""), loss("[7, 8, 9]", ""));
  EXPECT_NE(loss("[1, 2, 3]", "data.document_mask=false"), loss("[7, 8, 9]", "data.document_mask=false"));
}

}  // namespace
}  // namespace quern::testing

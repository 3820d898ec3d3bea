#include "run_train.h"

namespace quern::testing {
namespace {

class Generate : public TrainTest {
 protected:
  Finished attempt(const std::string& words) const { return command("generate " + words); }
  /// Only what goes to stdout.
  std::string text(const std::string& words) const { return attempt(words + " 2>/dev/null").output; }
};

TEST_F(Generate, GoesOnWithWhatARunLearnedAndSoDoesItsExport) {
  std::string alphabets;
  for (int i = 0; i < 200; ++i) alphabets += "abcdéfghij ";
  write("text.txt", alphabets);
  ASSERT_EQ(train("training.steps=60 checkpoint.export_hf=true").status, 0);

  EXPECT_EQ(text("runs/run --prompt abc --max-tokens 33"), "abcdéfghij abcdéfghij abcdéfghij \n");
  EXPECT_EQ(text("runs/run/hf --prompt abc --max-tokens 8"), "abcdéfghij\n");
  EXPECT_TRUE(says_once(attempt("runs/run --prompt " + std::string(20, 'a')), 0, "last 16 of the prompt's 20"));

  const std::string hot = "runs/run --prompt a --temperature 3 --max-tokens 30 --seed ";
  EXPECT_EQ(text(hot + "1"), text(hot + "1"));
  EXPECT_NE(text(hot + "1"), text(hot + "2"));
}

TEST_F(Generate, EndsAtEosAndAtAnEndOfTurnOfManyTokens) {
  std::string chats;
  std::string records;
  for (int i = 0; i < 40; ++i) {
    chats += R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1<2"}]})";
    chats += '\n';
    records += "{\"text\": \"stone\"}\n";
  }
  write("chats.jsonl", chats);
  write("records.jsonl", records);
  const std::string both = "training.steps=80 training.global_batch_size=2 data.validation_fraction=0 ";
  ASSERT_EQ(train(both + "data.train=chats.jsonl data.chat_format=chatml data.seq_len=80 run.dir=chat").status, 0);
  ASSERT_EQ(train(both + "data.train=records.jsonl run.dir=words").status, 0);

  EXPECT_EQ(text("chat --chat --prompt Hi"), "1<2\n");
  EXPECT_EQ(text("words --prompt st"), "stone\n");
}

TEST_F(Generate, SaysWhatIsWrongWithItsArguments) {
  ASSERT_EQ(train().status, 0);
  EXPECT_TRUE(says_once(attempt("nowhere --prompt a"), 2, "nowhere holds no checkpoint and no config.json"));
  EXPECT_TRUE(says_once(attempt("runs/run"), 2, "--prompt is required"));
  EXPECT_TRUE(says_once(attempt("runs/run --prompt ''"), 2, "it is empty"));
  EXPECT_TRUE(says_once(attempt("runs/run --prompt a --chat"), 2, "no chat template"));
  EXPECT_TRUE(says_once(attempt("runs/run --prompt a --temperature -1"), 2, "--temperature is -1"));
  EXPECT_TRUE(says_once(attempt("runs/run --prompt a --max-tokens 0"), 2, "--max-tokens is 0"));
}

}  // namespace
}  // namespace quern::testing

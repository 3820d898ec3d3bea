#include <quern/trainers/data/token_index.h>

#include "data_fixture.h"

namespace quern::trainers {
namespace {

using ::testing::ElementsAre;
using namespace std::string_literals;

class TokenFilesTest : public DataTest {
 protected:
  /// Three sequences of 2, 3 and 4 tokens. The first two are one document.
  static std::string index(char type, int64_t width, uint64_t sequences = 3, uint64_t bounds = 3) {
    return "MMIDIDX\0\0"s + bytes_of<uint64_t>({1}) + type + bytes_of<uint64_t>({sequences, bounds}) +
           bytes_of<int32_t>({2, 3, 4}) + bytes_of<int64_t>({0, 2 * width, 5 * width}) + bytes_of<int64_t>({0, 2, 3});
  }
  static std::string llmc_header(int32_t magic, int32_t version, int32_t tokens) {
    return bytes_of<int32_t>({magic, version, tokens}) + std::string(1012, '\0');
  }
  static Samples samples(const std::string& path, const std::string& more = "run.seed=1") {
    return open({"data.train=" + path, "data.token_dtype=null", "model.vocab_size=128001", more}).train;
  }
};

TEST_F(TokenFilesTest, MegatronsIndexGivesTheWidthAndLargeIdsSurvive) {
  write("a.idx", index(8, 2));
  write_tokens<uint16_t>("a.bin", {1, 65535, 3, 4, 5, 6, 7, 8, 9});
  write("b.idx", index(4, 4));
  write_tokens<int32_t>("b.bin", {1, 65535, 65536, 128000, 5, 6, 7, 8, 9});
  write("c.idx", index(5, 8));
  write_tokens<int64_t>("c.bin", {1, 2, 3, 4, 5, 6, 7, (int64_t{1} << 32) + 8, 9});
  EXPECT_THAT(epoch(samples("a.bin")).targets, ElementsAre(65535, 3, 4, 5, 6, 7, 8, 9));
  EXPECT_THAT(epoch(samples("b.bin")).targets, ElementsAre(65535, 65536, 128000, 5, 6, 7, 8, 9));
  EXPECT_THAT([] { samples("c.bin"); }, refused_with("c.bin: the token at position 7 is 4294967304"));
}

TEST_F(TokenFilesTest, AMegatronDatasetCountsOnceHoweverItIsNamed) {
  write("d/a.v1.idx", index(8, 2));
  write_counting("d/a.v1.bin", 9);
  for (const char* name : {"d/a.v1", "d/a.v1.idx", "d/*.idx", "d/*"}) EXPECT_EQ(samples(name).tokens(), 9) << name;
}

TEST_F(TokenFilesTest, TheDocumentMaskFollowsTheIndexOrElseEos) {
  write("a.idx", index(8, 2));
  write_counting("a.bin", 9);
  EXPECT_THAT(epoch(samples("a.bin")).positions, ::testing::IsEmpty());
  EXPECT_THAT(epoch(samples("a.bin", "data.document_mask=true")).positions, ElementsAre(0, 1, 2, 3, 0, 0, 1, 2));

  write_counting("b.bin", 6);
  const Dataset bare =
      open({"data.train=[b.bin, b.bin]", "data.document_mask=true", "data.seq_len=11", "model.eos_token_id=3"});
  EXPECT_THAT(epoch(bare.train).positions, ElementsAre(0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 0));
  EXPECT_THAT(opening({"data.train=b.bin", "data.document_mask=true"}), refused_with("b.bin", "model.eos_token_id"));
}

TEST_F(TokenFilesTest, ADamagedIndexIsRefusedByName) {
  write_counting("a.bin", 9);
  const std::vector<std::pair<std::string, std::string>> damaged{
      {index(8, 2, uint64_t{1} << 62), "promises 4611686018427387904 sequences"},
      {index(8, 2, 3, ~uint64_t{0}), "18446744073709551615 document bounds"},
      {index(8, 2).substr(0, 60), "cut short"},
      {index(8, 2, 0), "no documents"},
      {index(4, 4), "the .bin file has 18"},
      {index(7, 4), "type 7"},
      {"TNTIDX", "lazy"},
      {"", "MMIDIDX"},
  };
  for (const auto& [content, reason] : damaged) {
    write("a.idx", content);
    EXPECT_THAT(opening({"data.train=a.bin"}), refused_with("a.idx: ", reason));
  }
}

TEST_F(TokenFilesTest, ADocumentPastTwoBillionTokensIsWrittenAsSeveralSequences) {
  const std::string content = MegatronIndex::write(std::vector<int64_t>{3, 5'000'000'000, 4}, 2);
  const MegatronIndex written(content, 2 * 5'000'000'007);
  EXPECT_THAT(written.starts_within(0, 5'000'000'007), ElementsAre(0, 3, 5'000'000'003));
  EXPECT_EQ(content.substr(18, 16), bytes_of<uint64_t>({5, 4}));
}

TEST_F(TokenFilesTest, LlmcShardsOfBothWidthsFormOneStream) {
  write("a.bin", llmc_header(20240520, 1, 2) + bytes_of<uint16_t>({1, 65535}));
  write("b.bin", llmc_header(20240801, 7, 3) + bytes_of<uint32_t>({65536, 128000, 5}));
  EXPECT_THAT(epoch(samples("'*.bin'")).targets, ElementsAre(65535, 65536, 128000, 5));
}

TEST_F(TokenFilesTest, ADamagedLlmcShardIsRefusedByName) {
  write("a.bin", llmc_header(20240520, 1, -1) + std::string(20, '\0'));
  EXPECT_THAT(opening({"data.train=a.bin"}), refused_with("a.bin: ", "promises 4294967295 tokens", "20 bytes"));
  write("a.bin", llmc_header(20240520, 2, 0));
  EXPECT_THAT(opening({"data.train=a.bin"}), refused_with("version 2"));
  write("a.bin", llmc_header(20240520, 1, 0).substr(0, 100));
  EXPECT_THAT(opening({"data.train=a.bin"}), refused_with("ends within"));
}

}  // namespace
}  // namespace quern::trainers

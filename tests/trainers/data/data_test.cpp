#include <algorithm>
#include <array>
#include <set>
#include <span>

#include <quern/trainers/data/permutation.h>
#include <quern/trainers/data/prefetcher.h>

#include "data_fixture.h"

namespace quern::trainers {
namespace {

using ::testing::ElementsAre;
using namespace std::string_literals;

TEST_F(DataTest, UnshuffledWindowsFollowOneAnotherAndStartOver) {
  const Samples train = counting(12).train;
  EXPECT_EQ(train.size(), 2);
  EXPECT_THAT(batch(train, 0, 3).inputs, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3));
  EXPECT_THAT(batch(train, 1, 2).targets, ElementsAre(5, 6, 7, 8, 1, 2, 3, 4));
}

TEST_F(DataTest, EachEpochMovesTheCutsAndPermutesTheWindows) {
  const Samples train = counting(201, {"data.shuffle=true"}).train;
  ASSERT_EQ(train.size(), 50);
  std::set<int32_t> offsets;
  std::set<std::vector<int32_t>> orders;
  for (int64_t epoch = 0; epoch < 30; ++epoch) {
    const HostBatch all = batch(train, epoch * 50, 50);
    std::vector<int32_t> starts;
    for (size_t i = 0; i < all.inputs.size(); ++i) {
      if (i % 4 == 0) starts.push_back(all.inputs[i]);
      ASSERT_EQ(all.inputs[i], starts.back() + i % 4);
      ASSERT_EQ(all.targets[i], all.inputs[i] + 1);
    }
    orders.insert(starts);
    std::ranges::sort(starts);
    offsets.insert(starts[0]);
    for (int32_t i = 0; i < 50; ++i) ASSERT_EQ(starts[i], std::min(starts[0] + (4 * i), 196));
  }
  EXPECT_THAT(offsets, ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(orders.size(), 30);
}

TEST_F(DataTest, ASampleDependsOnTheSeedAndItsNumberAlone) {
  const auto whole = batch(counting(99, {"data.shuffle=true"}).train, 0, 60).inputs;
  const Samples again = counting(99, {"data.shuffle=true", "training.global_batch_size=7"}).train;
  for (int64_t first = 57; first >= 0; first -= 3) {
    EXPECT_TRUE(std::ranges::equal(batch(again, first, 3).inputs, std::span(whole).subspan(first * 4, 12)));
  }
  EXPECT_NE(batch(counting(99, {"data.shuffle=true", "run.seed=1"}).train, 0, 60).inputs, whole);
}

TEST_F(DataTest, AStepHasTheSameSamplesOnAnyNumberOfRanksAndAfterAnyStep) {
  write_counting("a.bin", 50);
  std::string records;
  for (int32_t i = 0; i < 30; ++i) records += labelled(std::vector(2 + i % 3, 100 + i));
  write("b.jsonl", records);
  const std::vector<std::string> mixture{"data.train=[{path: a.bin, weight: 2}, {path: b.jsonl, weight: 1}]",
                                         "data.shuffle=true"};
  const Samples whole = open(mixture).train;
  for (const int64_t ranks : {1, 2, 3, 6}) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      Prefetcher prefetcher(open(mixture).train, 6, rank, ranks);
      for (const int64_t index : {0, 1, 2, 40, 41, 3, 3, 4}) {
        const HostBatch own = prefetcher.batch(index);
        const HostBatch all = batch(whole, 6 * index, 6);
        for (const auto part : {&HostBatch::inputs, &HostBatch::targets, &HostBatch::positions}) {
          ASSERT_THAT(own.*part, ::testing::ElementsAreArray((all.*part).data() + rank * 24 / ranks, 24 / ranks));
        }
      }
    }
  }
}

TEST_F(DataTest, AMixtureKeepsToItsWeightsAndEachSourceToItsOwnEpochs) {
  write_counting("a.bin", 41);
  write_counting("b.bin", 13, 1000);
  write_counting("c.bin", 401, 2000);
  const Samples train =
      open({"data.train=[{path: a.bin, weight: 0.2}, {path: b.bin, weight: 0.7}, {path: c.bin, weight: 0.1}]"}).train;
  EXPECT_EQ(train.size(), 113);
  const std::array weights{0.2, 0.7, 0.1};
  const std::array sizes{10, 3, 100};
  std::array<int, 3> counts{};
  for (int sample = 0; sample < 1000; ++sample) {
    const int32_t start = batch(train, sample, 1).inputs[0];
    const int source = start / 1000;
    ASSERT_EQ(start % 1000, 4 * (counts.at(source)++ % sizes.at(source)));
    ASSERT_NEAR(counts.at(source), weights.at(source) * (sample + 1), 1);
  }
}

TEST_F(DataTest, ValidationKeepsToTheWeightsAndRepeatsNothing) {
  write_counting("a.bin", 90);
  write_counting("b.bin", 900, 1000);
  const Dataset data =
      open({"data.train=[{path: a.bin, weight: 2}, {path: b.bin, weight: 3}]", "data.validation_fraction=0.1"});
  ASSERT_EQ(data.validation.value().size(), 5);
  std::vector<int32_t> starts(6);
  for (int64_t sample = 0; sample < 6; ++sample) starts[sample] = batch(*data.validation, sample, 1).targets[0];
  EXPECT_THAT(starts, ::testing::UnorderedElementsAre(82, 86, 1811, 1815, 1819, unscored));
}

TEST(Permutation, IsABijectionAtEverySize) {
  for (const int64_t size : {1, 2, 3, 4, 5, 15, 16, 17, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(permute(i, size, 7));
    EXPECT_EQ(seen.size(), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(Permutation, SpreadsNeighboursOverAHugeRange) {
  constexpr int64_t tenth = 1'000'000'000'000;
  std::vector<int> counts(10);
  for (int64_t i = 0; i < 10'000; ++i) ++counts.at(permute(i, 10 * tenth, 7) / tenth);
  for (const int count : counts) EXPECT_NEAR(count, 1000, 120);  // four standard deviations
}

TEST_F(DataTest, TheHeldOutTailIsInOrderAndThenPadding) {
  const Dataset data = counting(100, {"data.validation_fraction=0.07", "data.shuffle=true"});
  EXPECT_EQ(std::ranges::max(batch(data.train, 0, 500).targets), 92);
  const HostBatch tail = batch(data.validation.value(), 0, 2);
  EXPECT_THAT(tail.inputs, ElementsAre(93, 94, 95, 96, 0, 0, 0, 0));
  EXPECT_THAT(tail.targets, ElementsAre(94, 95, 96, 97, -100, -100, -100, -100));
}

TEST_F(DataTest, WhatIsValidatedOnIsNotTrainedOnByAccident) {
  for (const char* name : {"a.txt", "v.txt"}) write(name, "the mill turns and turns");
  EXPECT_THAT(opening({"data.train='*.txt'", "data.validation=v.txt"}), refused_with("v.txt is trained on too"));
  EXPECT_THAT(opening({"data.train=[v.txt, '*.txt']", "data.validation_fraction=0.2"}), refused_with("given twice"));
  EXPECT_NO_THROW(open({"data.train=[v.txt, v.txt]", "data.validation=v.txt"}));
}

TEST_F(DataTest, EpochsTokensAndEvaluationsRoundUpToWholeBatches) {
  EXPECT_EQ(counting(81).steps, 10);
  EXPECT_EQ(counting(81, {"training.epochs=1"}).steps, 4);
  EXPECT_EQ(counting(81, {"training.epochs=0.9"}).steps, 3);
  EXPECT_EQ(counting(81, {"training.tokens=48"}).steps, 2);
  EXPECT_EQ(counting(81, {"training.tokens=49"}).steps, 3);
  EXPECT_THAT([] { counting(81, {"training.epochs=1e20"}); }, refused_with("training.epochs", "at most"));
  EXPECT_EQ(counting(81).validation_batches, 0);
  EXPECT_EQ(counting(81, {"data.validation=count.bin"}).validation_batches, 4);
  EXPECT_EQ(counting(81, {"data.validation=count.bin", "eval.batches=2"}).validation_batches, 2);
}

TEST_F(DataTest, FilesFormOneStreamWithAGlobsInOrderOfName) {
  write("z[1].txt", "ab");
  write("d/2.txt", "defghi");
  write("d/1.txt", "c");
  const HostBatch all = batch(open({"data.train=['z[1].txt', d/*.txt]"}).train, 0, 2);
  EXPECT_EQ(std::string(all.targets.begin(), all.targets.end()), "bcdefghi");
}

TEST_F(DataTest, TextLosesOnlyItsByteOrderMarkAndTheCrOfCrlf) {
  write("a.txt", "\xef\xbb\xbfz\r\n\r\xe9\x1a\r\r\n!");
  EXPECT_THAT(batch(open({"data.seq_len=7"}).train, 0, 1).inputs, ElementsAre('z', '\n', '\r', 0xe9, 0x1a, '\r', '\n'));
}

TEST_F(DataTest, LargeTokenIdsSurvive) {
  write_tokens<uint16_t>("a.bin", {65535, 0, 32768, 1, 2});
  write_tokens<uint32_t>("b.bin", {65535, 65536, 128000, 1, 2});
  EXPECT_THAT(batch(open({"data.train=a.bin", "model.vocab_size=65536"}).train, 0, 1).inputs,
              ElementsAre(65535, 0, 32768, 1));
  EXPECT_THAT(
      batch(open({"data.train=b.bin", "model.vocab_size=128001", "data.token_dtype=uint32"}).train, 0, 1).inputs,
      ElementsAre(65535, 65536, 128000, 1));
}

TEST_F(DataTest, AnIdPastTheVocabularyIsRefusedWithFileAndPosition) {
  write_tokens<uint32_t>("a.bin", {1, 2, 3, 4, 5});
  write_tokens<uint32_t>("b.bin", {1, 2, 4'000'000'000, 4, 5});
  EXPECT_THAT(opening({"data.train=[a.bin, b.bin]", "data.token_dtype=uint32"}),
              refused_with("b.bin: the token at position 2 is 4000000000", "32000"));
}

TEST_F(DataTest, TokensPastFourGigabytesAreReadAndChecked) {
  constexpr int64_t zeros = int64_t{1} << 32;
  resize_file(write("a.bin", ""), 2 * zeros);
  std::ofstream("a.bin", std::ios::app) << "\1\0\2\0\3\0\4\0\5\0\6\0\7\0\7\0\x09\0"s;
  const Samples train = open({"data.train=a.bin", "model.vocab_size=9"}).train;
  EXPECT_THAT(batch(train, zeros / 4, 1).targets, ElementsAre(2, 3, 4, 5));
  EXPECT_THAT([&] { batch(train, (zeros / 4) + 1, 1); }, refused_with("a.bin", "position 4294967304 is 9"));
}

TEST_F(DataTest, PrefetchingReportsAFaultOnlyWithItsOwnBatch) {
  constexpr int64_t zeros = 1 << 24;
  resize_file(write("a.bin", ""), 2 * zeros);
  std::ofstream("a.bin", std::ios::app) << bytes_of<uint16_t>({0, 40000, 0, 0, 0});
  Prefetcher prefetcher(open({"data.train=a.bin"}).train, 1, 0, 1);
  EXPECT_THAT(prefetcher.batch(zeros / 4 - 1).targets, ElementsAre(0, 0, 0, 0));
  EXPECT_THAT([&] { prefetcher.batch(zeros / 4); }, refused_with("a.bin", "position 16777217 is 40000"));
}

TEST_F(DataTest, MissingEmptyAndShortFilesAreRefused) {
  EXPECT_THAT(opening({}), refused_with("run.yaml:4: data.train: a.txt does not exist"));
  write("a.txt", "abcde");
  write("d/empty.txt", "\xef\xbb\xbf");
  EXPECT_NO_THROW(open({}));
  EXPECT_THAT(opening({"data.validation=d/*.md"}), refused_with("data.validation: d/*.md matches no file"));
  EXPECT_THAT(opening({"data.train=[a.txt, d/*]"}), refused_with("d/empty.txt is empty"));
  EXPECT_THAT(opening({"data.train=d"}), refused_with("d is a folder"));
  EXPECT_THAT(opening({"data.train=d/**/*.txt"}), refused_with("** is not supported"));
  EXPECT_THAT(opening({"data.seq_len=5"}), refused_with("data.train gives 5 tokens of a.txt", "needs 6"));
  EXPECT_THAT([] { counting(100, {"data.validation_fraction=0.04"}); },
              refused_with("data.validation_fraction gives 4 tokens", "for validation"));
}

TEST_F(DataTest, ATokenFileNeedsItsTypeAndAWholeNumberOfTokens) {
  write("a.bin", std::string(22, '\0'));
  EXPECT_THAT(opening({"data.train=a.bin", "data.token_dtype=null"}), refused_with("a.bin", "set data.token_dtype"));
  EXPECT_THAT(opening({"data.train=a.bin", "data.token_dtype=uint32"}), refused_with("a.bin has 22 bytes"));
}

TEST_F(DataTest, OtherFormatsAreRefusedByName) {
  const std::vector<std::array<std::string, 3>> files{
      {"a.JSON", "{}", "JSON"},
      {"a.csv", "a,b", "CSV"},
      {"a.tsv", "a\tb", "TSV"},
      {"table", "PAR1\x15", "(FROM 'table') TO 'out.jsonl'"},
      {"packed.txt", "\x1f\x8b\x08", "gunzip -k packed.txt"},
      {"a.txt.zst", "", "zstd"},
      {"array.bin", "\x93NUMPY", "NumPy"},
      {"alone.idx", "MMIDIDX\0"s, "needs the .bin"},
      {"wide.txt", "\xff\xfe", "UTF-16"},
      {"tokens.dat", "a\0"s, "binary file"},
  };
  for (const auto& [path, start, format] : files) {
    write(path, start + std::string(20, ' '));
    EXPECT_THAT(opening({"data.train=" + path}), refused_with(path + " is ", format));
  }
  EXPECT_THAT(batch(open({"data.train=a.csv", "data.format=text"}).train, 0, 1).inputs,
              ElementsAre('a', ',', 'b', ' '));
  EXPECT_THAT(opening({"data.train=packed.txt", "data.format=text"}), refused_with("gzip"));
}

}  // namespace
}  // namespace quern::trainers

#include <csignal>
#include <fstream>
#include <limits>

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <quern/core/io/safetensors.h>

#include "scratch.h"

namespace quern::safetensors {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string framed(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

class Safetensors : public ::testing::Test {
 protected:
  Reader open(const std::string& content) const {
    std::ofstream(path, std::ios::binary) << content;
    return Reader(path);
  }

  void expect_refused(const std::string& content, const std::string& reason) const {
    EXPECT_THAT([&] { open(content); }, ThrowsMessage<InputError>(AllOf(HasSubstr(path.string()), HasSubstr(reason))));
  }

  testing::Scratch folder;
  std::filesystem::path path = folder / "a.safetensors";
};

TEST_F(Safetensors, ASecondWriterIsRefusedAndATensorOutlivesItsReader) {
  std::ofstream(path.string() + ".partial") << std::string(1000, 'x');  // as a killed writer leaves it
  Writer first(path, {{"x", {2}}});
  first.write(std::vector<float>{1, 2});
  EXPECT_THAT([&] { Writer(path, {{"y", {2}}}); }, ThrowsMessage<Error>(HasSubstr("another writer")));
  first.commit();
  const StoredTensor x = Reader(path).at("x");
  EXPECT_THAT(x.values(), ElementsAre(1, 2));
}

TEST_F(Safetensors, WhatIsWrittenIsReadBack) {
  Writer writer(path, {{"z", {2, 3}}, {"empty", {0, 4}}, {"half", {3}, DType::bf16}, {"scalar", {}}}, {{"k", "v"}});
  writer.write(std::vector<float>{1, 2, 3, 4, 5, 1e-40F});
  writer.write({});
  writer.write(std::vector<float>{-2, 1.00390625F, 1.01171875F});
  writer.write(std::vector<float>{7});
  writer.commit();

  const Reader reader(path);
  EXPECT_EQ(reader.metadata(), (Metadata{{"k", "v"}}));
  EXPECT_THAT(reader.at("z").shape, ElementsAre(2, 3));
  EXPECT_THAT(reader.at("z").values(), ElementsAre(1, 2, 3, 4, 5, 1e-40F));
  EXPECT_THAT(reader.at("empty").values(), ElementsAre());
  EXPECT_THAT(reader.at("half").values(), ElementsAre(-2, 1, 1.015625F));  // ties round to even
  EXPECT_THAT(reader.at("scalar").values(), ElementsAre(7));
  EXPECT_THAT([&] { reader.at("y"); }, ThrowsMessage<InputError>(HasSubstr("no tensor y")));
}

TEST_F(Safetensors, AnyRangeIsReadAlone) {
  constexpr int64_t count = (1 << 20) + 5;  // more than the writer converts at a time
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 251);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Writer writer(path, {{"x", {count}, dtype}});
    writer.write(values);
    writer.commit();

    const Reader reader(path);
    std::vector<float> part(9);
    reader.at("x").read(count - 9, part);
    EXPECT_THAT(part, ::testing::ElementsAreArray(values.end() - 9, values.end()));
    EXPECT_THROW(reader.at("x").read(count - 8, part), Error);
    EXPECT_THROW(reader.at("x").read(-1, part), Error);
  }
}

TEST_F(Safetensors, HalfPrecisionIsWidenedExactlyAtAnyAlignment) {
  const Reader reader = open(framed(
      R"({"b":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"h":{"dtype":"F16","shape":[6],"data_offsets":[1,13]}})",
      "x" + bytes_of<uint16_t>({0x3c00, 0xc100, 0x0001, 0x7bff, 0xfc00, 0x7e00})));
  EXPECT_THAT(reader.at("h").values(),
              ElementsAre(1, -2.5, 0x1p-24F, 65504, -std::numeric_limits<float>::infinity(), ::testing::IsNan()));
  EXPECT_THAT([&] { reader.at("b").values(); }, ThrowsMessage<InputError>(HasSubstr("U8")));
}

TEST_F(Safetensors, ABrokenFrameIsRefused) {
  expect_refused("", "only 0 bytes");
  expect_refused(bytes_of<uint64_t>({UINT64_MAX}) + "{}", "claims a header");
  expect_refused(bytes_of<uint64_t>({3}) + "{}", "claims a header");
  expect_refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  expect_refused(framed("[]", ""), "not a JSON object");
  expect_refused(framed("{\"a\":", ""), "not a JSON object");
  expect_refused(framed(R"({"__metadata__":{"a":1}})", ""), "only text");
  expect_refused(framed("{\"a\":" + std::string(100'000, '[') + std::string(100'000, ']') + "}", ""), "no dtype");
}

TEST_F(Safetensors, AnEntryThatDisagreesWithTheDataIsRefused) {
  const auto file = [](const char* dtype, const char* shape, const char* offsets) {
    return framed(fmt::format(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype, shape, offsets),
                  std::string(8, '\0'));
  };
  EXPECT_EQ(open(file("F32", "[2]", "[0,8]")).at("w").numel, 2);
  expect_refused(file("F33", "[2]", "[0,8]"), "unknown dtype F33");
  expect_refused(file("F32", "[3]", "[0,8]"), "3 elements of F32 in 8 bytes");
  expect_refused(file("F32", "[-2,-1]", "[0,8]"), "shape of w");
  expect_refused(file("F32", "[2.0]", "[0,8]"), "shape of w");
  expect_refused(file("F32", "[4611686018427387906]", "[0,8]"), "overflows");
  expect_refused(file("F32", "[4]", "[0,16]"), "cut short");
  expect_refused(file("F32", "[2]", "[8,0]"), "[begin, end]");
  expect_refused(file("F32", "[2]", "[0]"), "[begin, end]");
  expect_refused(file("F32", "[2]", "[18446744073709551608,0]"), "data_offsets of w");
  expect_refused(file("F32", "[1]", "[4,8]"), "gap before w");
  expect_refused(file("F32", "[1]", "[0,4]"), "4 bytes follow");
  expect_refused(
      framed(
          R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
          "xyz"),
      "b overlaps");
}

TEST_F(Safetensors, AMissingFileOrAFolderIsAnInputError) {
  EXPECT_THAT([&] { const Reader reader(path); }, ThrowsMessage<InputError>(HasSubstr("No such file")));
  EXPECT_THAT([&] { const Reader reader(folder.path()); }, ThrowsMessage<InputError>(HasSubstr("directory")));
}

TEST_F(Safetensors, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  std::ofstream(path) << "old";
  {
    Writer writer(path, {{"a", {1}}, {"b", {2}}});
    writer.write(std::vector<float>{1});
    EXPECT_THAT([&] { writer.write(std::vector<float>{1}); }, ThrowsMessage<Error>(HasSubstr("b has the shape")));
    EXPECT_THAT([&] { writer.commit(); }, ThrowsMessage<Error>(HasSubstr("1 of 2")));
  }
  EXPECT_THROW(Writer(path, {{"a", {1}}, {"a", {1}}}), Error);
  EXPECT_EQ(MappedFile(path).text(), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Safetensors, AWriteThatRunsOutOfRoomNamesTheFile) {
  Writer writer(path, {{"a", {1000}}});
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{.rlim_cur = 1000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  std::string message;
  try {
    writer.write(std::vector<float>(1000));
  } catch (const Error& error) {
    message = error.what();
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(message, HasSubstr("cannot write " + path.string()));
}

}  // namespace
}  // namespace quern::safetensors

#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numbers>
#include <set>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <protozero/pbf_reader.hpp>
#include <unistd.h>

#include <quern/core/scope_exit.h>
#include <quern/trainers/metrics/progress.h>
#include <quern/trainers/metrics/tensorboard.h>

#include "../scratch_folder.h"

namespace quern::trainers {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using MetricsTest = InScratchFolder;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

const StepMetrics example{.step = 1200,
                          .tokens = 5'000'000'000,
                          .loss = std::numbers::pi,
                          .grad_norm = 0.42,
                          .lr = 2.99e-4,
                          .step_ms = 812,
                          .tokens_per_sec = 322'837,
                          .mfu = 0.54,
                          .peak_gib = 61.3};

TEST_F(MetricsTest, ARecordIsOnDiskAtOnceAndAtFullPrecision) {
  write("metrics.jsonl", "an earlier run\n");
  MetricsFile file("metrics.jsonl");
  file.write(example);
  EXPECT_EQ(json::parse(read("metrics.jsonl")), (json{{"step", 1200},
                                                      {"tokens", 5'000'000'000},
                                                      {"train/loss", std::numbers::pi},
                                                      {"train/grad_norm", 0.42},
                                                      {"train/lr", 2.99e-4},
                                                      {"perf/step_ms", 812},
                                                      {"perf/tokens_per_sec", 322'837},
                                                      {"perf/mfu", 0.54},
                                                      {"mem/peak_gib", 61.3}}));
}

TEST_F(MetricsTest, NumbersThatAreNotFiniteAreValidJson) {
  MetricsFile("metrics.jsonl").write({.step = 1, .loss = NAN, .grad_norm = INFINITY, .val_loss = 2.5});
  const json record = json::parse(read("metrics.jsonl"));
  EXPECT_TRUE(record.at("train/loss").is_null());
  EXPECT_TRUE(record.at("train/grad_norm").is_null());
  EXPECT_EQ(record.at("val/loss"), 2.5);
  EXPECT_FALSE(record.contains("perf/mfu"));
}

TEST_F(MetricsTest, EachStepIsWrittenOnce) {
  MetricsFile file("metrics.jsonl");
  file.write({.step = 1});
  file.write({.step = 2});
  EXPECT_THROW(file.write({.step = 2}), Error);
  EXPECT_EQ(std::ranges::count(read("metrics.jsonl"), '\n'), 2);
}

TEST_F(MetricsTest, AResumeDropsLaterAndHalfWrittenRecords) {
  const auto line = [](int64_t step) { return format_metrics({.step = step}) + "\n"; };
  const std::string half = line(30).substr(0, 11);
  const std::array tails{line(30), half, half + "\n", std::string(9, '\0'), line(30) + line(40)};
  for (const std::string& tail : tails) {
    write("metrics.jsonl", line(10) + line(20) + tail);
    MetricsFile("metrics.jsonl", 25).write({.step = 30});
    EXPECT_EQ(read("metrics.jsonl"), line(10) + line(20) + line(30));
  }
}

TEST_F(MetricsTest, AResumeKeepsWhatAnEditorMadeOfTheFile) {
  const std::string first = format_metrics({.step = 10});
  const std::string second = format_metrics({.step = 20});
  const std::array texts{first + "\n" + second, first + "\r" + second + "\r", "[" + first + "]", first + "\n# a note",
                         std::string(R"({"step": "10"})")};
  for (const std::string& text : texts) {
    write("metrics.jsonl", text);
    MetricsFile("metrics.jsonl", 25).write({.step = 30});
    EXPECT_EQ(read("metrics.jsonl"), text + "\n" + format_metrics({.step = 30}) + "\n");
  }
}

TEST_F(MetricsTest, ARecordReadsBackWithACallbacksMetrics) {
  StepMetrics metrics = example;
  metrics.own = {{"gate/mean", 0.25}};
  EXPECT_EQ(format_metrics(parse_metrics(format_metrics(metrics))), format_metrics(metrics));
}

TEST_F(MetricsTest, WriteErrorsAreReported) {
  EXPECT_THAT([] { MetricsFile("absent/metrics.jsonl"); }, ThrowsMessage<Error>(HasSubstr("absent/metrics.jsonl")));
  EXPECT_THAT([] { MetricsFile("/dev/full").write(example); }, ThrowsMessage<Error>(HasSubstr("No space")));
}

TEST_F(MetricsTest, TheLineSuitsLargeAndSmallRuns) {
  EXPECT_EQ(format_step(example, 20000),
            "step 1200/20000 | loss 3.1416 | grad_norm 0.42 | lr 2.99e-04 | 812 ms | 323k tok/s | mfu 54% | "
            "mem 61.3 GiB | eta 4h14m");
  const StepMetrics small{.step = 1,
                          .loss = NAN,
                          .grad_norm = 0.004,
                          .val_loss = 2,
                          .step_ms = 2.5,
                          .tokens_per_sec = 1500,
                          .peak_gib = 0.012};
  EXPECT_EQ(format_step(small, 26001),
            "step 1/26001 | loss nan | val_loss 2.0000 | grad_norm 0.004 | lr 0.00e+00 | 2.5 ms | 1.5k tok/s | "
            "mem 12 MiB | eta 1m05s");
}

TEST_F(MetricsTest, TinyTimesAndSizesKeepTheirDigits) {
  EXPECT_THAT(format_step({.step_ms = 0.4}, 1), HasSubstr("| 0.4 ms |"));
  EXPECT_EQ(format_memory(0.3 / 1024), "0.3 MiB");
  EXPECT_EQ(format_memory(0.5), "512 MiB");
  EXPECT_EQ(format_memory(1), "1.0 GiB");
}

TEST_F(MetricsTest, AFileGetsPlainLines) {
  const File file(std::fopen("log", "w"), std::fclose);
  Progress(2400, file.get()).step(example);
  EXPECT_EQ(read("log"), format_step(example, 2400) + "\n");
}

std::string shown_on_a_terminal() {
  setenv("TERM", "xterm", 1);
  unsetenv("NO_COLOR");
  const File screen(fdopen(posix_openpt(O_RDWR | O_NOCTTY), "r"), std::fclose);
  require(screen && unlockpt(fileno(screen.get())) == 0, "no pseudo-terminal is free");
  {
    const File terminal(fdopen(open(ptsname(fileno(screen.get())), O_WRONLY | O_NOCTTY), "w"), std::fclose);
    require(terminal != nullptr, "cannot open the pseudo-terminal");
    Progress(2400, terminal.get()).step(example);
  }
  std::string shown(1000, '\0');
  shown.resize(std::fread(shown.data(), 1, shown.size(), screen.get()));
  return shown;
}

TEST_F(MetricsTest, ATerminalGetsColourAndABar) {
  const std::string shown = shown_on_a_terminal();
  EXPECT_THAT(shown, HasSubstr("loss \x1b[36m3.1416\x1b[0m"));
  EXPECT_THAT(shown, ::testing::EndsWith("\n[====================                    ] 50%\r\x1b[K"));
}

TEST_F(MetricsTest, ALaunchersPseudoTerminalGetsPlainLines) {
  setenv("OMPI_COMM_WORLD_SIZE", "1", 1);
  const ScopeExit restore([] { unsetenv("OMPI_COMM_WORLD_SIZE"); });
  EXPECT_EQ(shown_on_a_terminal(), format_step(example, 2400) + "\r\n");
}

/// Bit by bit, from the definition.
uint32_t masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

/// Takes `size` bytes and their checksum from the front of `rest`.
std::string_view take_checked(std::string_view& rest, size_t size) {
  const std::string_view bytes = rest.substr(0, size);
  const uint32_t crc = masked_crc32c(bytes);
  EXPECT_EQ(rest.substr(size, 4), std::string_view(reinterpret_cast<const char*>(&crc), 4));
  rest = rest.substr(size + 4);
  return bytes;
}

protozero::pbf_reader field_of(protozero::pbf_reader message, uint32_t number) {
  require(message.next(number), "the message has no field {}", number);
  return message;
}

json decode_event(protozero::pbf_reader event) {
  json decoded{{"step", field_of(event, 2).get_int64()}};
  while (event.next()) {
    if (event.tag() == 3) {
      decoded["version"] = event.get_string();
    } else if (event.tag() == 7) {
      decoded["session"] = field_of(event.get_message(), 1).get_enum();
    } else if (event.tag() == 5) {
      for (auto summary = event.get_message(); summary.next(1);) {
        const auto value = summary.get_message();
        decoded[field_of(value, 1).get_string()] = field_of(value, 2).get_float();
      }
    } else {
      event.skip();
    }
  }
  return decoded;
}

class EventsTest : public InScratchFolder {
 protected:
  /// Of all files, in the order of their names.
  static std::vector<json> events() {
    std::vector<json> all;
    for (const auto& path : std::set<std::filesystem::path>(std::filesystem::directory_iterator("board"), {})) {
      EXPECT_THAT(path.string(), HasSubstr("tfevents"));
      const std::string bytes = read(path);
      for (std::string_view rest = bytes; !rest.empty();) {
        uint64_t size = 0;
        std::memcpy(&size, take_checked(rest, sizeof(size)).data(), sizeof(size));
        const std::string_view event = take_checked(rest, size);
        all.push_back(decode_event({event.data(), event.size()}));
      }
    }
    return all;
  }
};

TEST_F(EventsTest, AnEventIsOnDiskAtOnceWithTheTagsAndValuesOfTheRecord) {
  EventFile file("board", 1);
  file.write(example);
  MetricsFile("metrics.jsonl").write(example);
  json expected = json::parse(read("metrics.jsonl"));
  for (json& value : expected) value = value.get<float>();
  EXPECT_EQ(events().back(), expected);
}

TEST_F(EventsTest, EachJobSaysFromWhichStepItTakesOver) {
  EventFile("board", 1).write({.step = 30});
  EventFile("board", 21).write({.step = 30});
  const std::vector<json> all = events();
  ASSERT_EQ(all.size(), 6);
  EXPECT_EQ(all[0].at("version"), "brain.Event:2");
  EXPECT_EQ(all[1], (json{{"step", 1}, {"session", 1}}));
  EXPECT_EQ(all[4], (json{{"step", 21}, {"session", 1}}));
}

}  // namespace
}  // namespace quern::trainers

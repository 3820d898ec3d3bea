#include <cmath>
#include <memory>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <quern/trainers/metrics/progress.h>

#include "scratch.h"

namespace quern::trainers {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using MetricsTest = InScratchFolder;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr StepMetrics example{.step = 1200,
                              .tokens = 5'000'000'000,
                              .loss = 3.141592653589793,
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
                                                      {"train/loss", 3.141592653589793},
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
            "mem 0.012 GiB | eta 1m05s");
}

TEST_F(MetricsTest, AFileGetsPlainLines) {
  const File file(std::fopen("log", "w"), std::fclose);
  Progress(2400, file.get()).step(example);
  EXPECT_EQ(read("log"), format_step(example, 2400) + "\n");
}

TEST_F(MetricsTest, ATerminalGetsColourAndABar) {
  setenv("TERM", "xterm", 1);
  unsetenv("NO_COLOR");
  const File screen(fdopen(posix_openpt(O_RDWR | O_NOCTTY), "r"), std::fclose);
  ASSERT_TRUE(screen && unlockpt(fileno(screen.get())) == 0);
  {
    const File terminal(fdopen(open(ptsname(fileno(screen.get())), O_WRONLY | O_NOCTTY), "w"), std::fclose);
    ASSERT_TRUE(terminal);
    Progress(2400, terminal.get()).step(example);
  }
  std::string shown(1000, '\0');
  shown.resize(std::fread(shown.data(), 1, shown.size(), screen.get()));
  EXPECT_THAT(shown, HasSubstr("loss \x1b[36m3.1416\x1b[0m"));
  EXPECT_THAT(shown, ::testing::EndsWith("\n[====================                    ] 50%\r\x1b[K"));
}

}  // namespace
}  // namespace quern::trainers

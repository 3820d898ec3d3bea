#include <nlohmann/json.hpp>

#include <quern/trainers/commands/commands.h>
#include <quern/trainers/metrics/metrics.h>
#include <quern/trainers/report/page.h>

#include "../scratch_folder.h"

namespace quern::trainers {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::Not;

const std::string two_steps = "{\"step\": 1, \"train/loss\": 4.5}\n{\"step\": 2, \"train/loss\": 3.5}\n";

class ReportTest : public InScratchFolder {
 protected:
  static std::string page_of(const std::vector<std::string>& folders) {
    write_report(folders, "page.html");
    return read("page.html");
  }
  /// What a browser takes for the page's data: all up to the first end tag.
  static json data_of(const std::vector<std::string>& folders) {
    const std::string page = page_of(folders);
    const size_t start = page.find('>', page.find(R"(<script id="data")")) + 1;
    return json::parse(page.substr(start, page.find("</script", start) - start));
  }
  static json run_with(const std::string& metrics) {
    write("run/metrics.jsonl", metrics);
    return data_of({"run"}).at("runs").at(0);
  }
  static auto reading(const std::string& metrics) {
    return [=] { run_with(metrics); };
  }
};

TEST_F(ReportTest, ShowsWhatARunWrote) {
  std::filesystem::create_directory("run");
  MetricsFile file("run/metrics.jsonl");
  file.write({.step = 10, .tokens = 80, .loss = 4.123456789, .val_loss = 4.25, .max_load = 1.5});
  file.write({.step = 20, .tokens = 160, .loss = NAN, .max_load = 1.25});
  const json run = data_of({"run"}).at("runs").at(0);
  EXPECT_EQ(run.at("step"), 20);
  EXPECT_EQ(run.at("curves").at("train/loss"), json::parse("[[10, 4.12346], [20, null]]"));
  EXPECT_EQ(run.at("curves").at("val/loss"), json::parse("[[10, 4.25]]"));
  EXPECT_EQ(run.at("curves").at("moe/max_load"), json::parse("[[10, 1.5], [20, 1.25]]"));
  EXPECT_EQ(run.at("curves").size(), 6);
  EXPECT_EQ(run.at("latest").at("tokens"), 160);
  EXPECT_EQ(run.at("latest").at("val/loss"), 4.25);
  EXPECT_TRUE(run.at("latest").at("train/loss").is_null());
}

TEST_F(ReportTest, ThePageNeedsNoOtherFile) {
  write("run/metrics.jsonl", two_steps);
  const std::string page = page_of({"run"});
  EXPECT_THAT(page, HasSubstr("class Chart"));
  for (const char* text : {"{{", "src=", "href=", "url(", "import "}) EXPECT_THAT(page, Not(HasSubstr(text)));
}

TEST_F(ReportTest, AMillionStepsMakeASmallPageThatKeepsTheSpikes) {
  RunLog log{.folder = "/run"};
  Curve& curve = log.curves["train/loss"];
  for (int64_t step = 1; step <= 1'000'000; ++step) {
    curve.add(step, step == 654'321 ? 99.0 : step == 654'322 ? NAN : step == 7 ? -1.0 : 2.0);
  }
  int64_t next = 1;
  for (const StepSpan& span : curve.spans()) {
    EXPECT_EQ(span.first_step, next);
    next = span.last_step + 1;
    const bool spike = span.first_step <= 654'321 && 654'321 <= span.last_step;
    const bool dip = span.first_step == 1;
    EXPECT_EQ(span.records(), next - span.first_step);
    EXPECT_EQ(span.not_finite, spike ? 1 : 0);
    EXPECT_EQ(span.high, spike ? 99 : 2);
    EXPECT_EQ(span.low, dip ? -1 : 2);
    EXPECT_NEAR(span.mean, 2 + (spike ? 97.0 : dip ? -3.0 : 0.0) / static_cast<double>(span.finite), 1e-12);
  }
  EXPECT_EQ(next, 1'000'001);
  EXPECT_GE(curve.spans().size(), Curve::max_spans / 2);
  const std::string page = render_page({log});
  EXPECT_LT(page.size(), 60'000);
  EXPECT_THAT(page, HasSubstr(",99.0,654321,1]"));
}

TEST_F(ReportTest, FilesAsPeopleSaveThemReadLikeCleanOnes) {
  const json clean = run_with(two_steps);
  EXPECT_EQ(clean.at("curves").at("train/loss"), json::parse("[[1, 4.5], [2, 3.5]]"));
  EXPECT_EQ(run_with("\xef\xbb\xbf\r\n{\"step\": 1, \"train/loss\": 4.5}\r\n \r\n{\"step\": 2, \"train/loss\": 3.5}"),
            clean);
}

TEST_F(ReportTest, ARunThatIsStillWritingIsShownSoFar) {
  EXPECT_EQ(run_with(two_steps + R"({"step": 3, "train/loss": 2)"), run_with(two_steps));
  EXPECT_EQ(run_with("").at("step"), 0);
}

TEST_F(ReportTest, ABadLineIsRefusedWithItsFileAndLine) {
  const auto third = [](const std::string& line) { return reading(two_steps + line + "\n"); };
  EXPECT_THAT(third(R"({"step": 3, "train/lo)"), refused_with("run/metrics.jsonl:3:", "JSON object"));
  EXPECT_THAT(third(std::string(30'000, '[') + std::string(30'000, ']')), refused_with(":3:", "JSON object"));
  EXPECT_THAT(reading("{\"step\": 1}\r{\"step\": 2}\r"), refused_with(":1:", "LF or CRLF"));
  EXPECT_THAT(third(R"({"train/loss": 1})"), refused_with(":3:", "\"step\""));
  EXPECT_THAT(third(R"({"step": 2.5})"), refused_with(":3:", "whole number"));
  EXPECT_THAT(third(R"({"step": 2})"), refused_with(":3:", "step 2 follows step 2"));
  EXPECT_THAT(third(R"({"step": 3, "val/loss": "low"})"), refused_with(":3:", "val/loss", "string"));
  EXPECT_THAT(third(std::string(100'000, ' ')), refused_with(":3:", "64 KiB"));
}

TEST_F(ReportTest, BadPathsAreRefusedAndLeaveAnOldPageAlone) {
  write("run/metrics.jsonl", two_steps);
  write("page.html", "old");
  std::filesystem::create_directories("odd/metrics.jsonl");
  EXPECT_THAT([] { page_of({"run", "absent"}); }, refused_with("absent holds no metrics.jsonl"));
  EXPECT_THAT([] { page_of({"odd"}); }, refused_with("cannot read odd/metrics.jsonl"));
  EXPECT_THAT([] { write_report({"run"}, "absent/page.html"); }, refused_with("--out is absent/page.html"));
  EXPECT_THAT([] { write_report({"run"}, write("mine.yaml", "")); }, refused_with("a file that is no page"));
  EXPECT_EQ(read("page.html"), "old");
}

TEST_F(ReportTest, RunsGetTheShortestNamesThatTellThemApart) {
  for (const std::string folder : {"a/x/run", "b/x/run", "b/y/run", "b/rerun"})
    write(folder + "/metrics.jsonl", two_steps);
  const json data = data_of({"a/x/run", "b/x/run/", "b/y/run/.", "b/rerun"});
  std::vector<std::string> names;
  for (const json& run : data.at("runs")) names.push_back(run.at("name"));
  EXPECT_THAT(names, ::testing::ElementsAre("a/x/run", "b/x/run", "y/run", "rerun"));
}

TEST_F(ReportTest, ListsOnlyTheKeysThatDiffer) {
  const std::string file(300, 'f');
  for (const std::string folder : {"a", "b", "bare"}) write(folder + "/metrics.jsonl", two_steps);
  write("a/config.yaml", "run: {dir: a, seed: 1}\nmodel: {lora: {r: 8}}\ndata: {train: [" + file + ", x]}\n");
  write("b/config.yaml", "run: {dir: b, seed: 1}\ndata: {train: [" + file + ", y]}\n");
  EXPECT_EQ(data_of({"a", "b", "bare"}).at("differences"),
            (json{{"model.lora.r", {"8", nullptr, nullptr}},
                  {"data.train", {"[" + file + ", x]", "[" + file + ", y]", nullptr}}}));
}

TEST_F(ReportTest, ComparesTheResolvedConfigsWhereTheUsersOwnLieBesideThem) {
  for (const std::string seed : {"1", "2"}) {
    write(seed + "/metrics.jsonl", two_steps);
    write(seed + "/config.yaml", "run: {seed: 0}\n");
    write(seed + "/config.resolved.yaml", "run: {seed: " + seed + "}\n");
  }
  EXPECT_EQ(data_of({"1", "2"}).at("differences"), json::parse(R"({"run.seed": ["1", "2"]})"));
}

TEST_F(ReportTest, UsersTextStaysText) {
  const std::string name = "<!--<b>{{data}} & \"é\"";
  for (const std::string& folder : {name, std::string("latin-\xe9")}) write(folder + "/metrics.jsonl", two_steps);
  write(name + "/config.yaml", "data: {separator: '</script><b>'}\n");
  write("latin-\xe9/config.yaml", "data: {separator: x}\n");
  const json data = data_of({name, "latin-\xe9"});
  EXPECT_EQ(data.at("runs").at(0).at("name"), name);
  EXPECT_EQ(data.at("runs").at(1).at("name"), "latin-\ufffd");
  EXPECT_EQ(data.at("differences").at("data.separator").at(0), "</script><b>");
  EXPECT_THAT(read("page.html"), Not(HasSubstr("<b>")));
}

}  // namespace
}  // namespace quern::trainers

#include <cerrno>
#include <cstring>
#include <fstream>

#include <quern/trainers/commands/commands.h>
#include <quern/trainers/report/page.h>

namespace quern::trainers {

void write_report(const std::vector<std::string>& run_dirs, const std::string& out) {
  std::vector<RunLog> runs;
  runs.reserve(run_dirs.size());
  for (const std::string& folder : run_dirs) runs.push_back(read_run_log(folder));
  if (const std::filesystem::path path = out; is_regular_file(path) && !path.extension().string().starts_with(".htm")) {
    reject("--out is {}, which would replace a file that is no page; give a name such as report.html", out);
  }
  std::ofstream file(out, std::ios::binary);
  if (!file) reject("--out is {}, which must be a file that can be written: {}", out, std::strerror(errno));
  file << render_page(runs) << std::flush;
  if (!file) fail("cannot write {}: {}", out, std::strerror(errno));
  fmt::print("wrote {}\n", out);
}

}  // namespace quern::trainers

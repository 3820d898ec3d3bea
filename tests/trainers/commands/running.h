#pragma once

#include <array>
#include <csignal>
#include <cstdio>
#include <utility>

#include <quern/core/device.h>

#include "run_train.h"

namespace quern::testing {

/// A program that goes on while the test reads its output.
class Running {
 public:
  Running(const Scratch& folder, const std::string& command)
      : pipe_(popen(  // NOLINT(bugprone-command-processor)
            fmt::format(R"(cd '{}' && echo $$ && XDG_CACHE_HOME="$PWD/cache" exec {} 2>&1 </dev/null)",
                        folder.path().string(), command)
                .c_str(),
            "r")),
        pid_(std::stoi(next_line())) {}
  ~Running() {
    if (pipe_ == nullptr) return;
    signal(SIGTERM);
    finish();
  }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

  /// Reads on to the next line that holds `text`. False if the output ends first.
  bool prints(const std::string& text) {
    for (std::string line; !(line = next_line()).empty();) {
      output_ += line;
      if (line.contains(text)) return true;
    }
    return false;
  }
  const std::string& output() const { return output_; }
  void signal(int number) const { kill(pid_, number); }

  Finished finish() {
    while (prints("")) {
    }
    return {wait_for(std::exchange(pipe_, nullptr)), output_};
  }

 private:
  std::string next_line() {
    std::array<char, 4096> line{};
    return std::fgets(line.data(), line.size(), pipe_) != nullptr ? line.data() : "";
  }

  std::FILE* pipe_;
  pid_t pid_;
  std::string output_;
};

/// Without the times and the memory, which no two runs share.
inline std::vector<Record> without_speeds(std::vector<Record> records) {
  for (Record& record : records)
    std::erase_if(
        record, [](const auto& field) { return field.first.starts_with("perf/") || field.first.starts_with("mem/"); });
  return records;
}

}  // namespace quern::testing

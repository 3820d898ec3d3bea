#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include <quern/core/error.h>

namespace quern::testing {

/// A new, empty folder that is removed with all that it holds.
class Scratch {
 public:
  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "quern-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "cannot make the folder {}", name);
    path_ = name;
  }
  ~Scratch() { std::filesystem::remove_all(path_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace quern::testing

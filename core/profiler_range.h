#pragma once

#include <cstdint>
#include <string>

namespace quern {

/// An NVTX range, for Nsight. It is of the start/end kind, so ranges need not nest. Without CUDA it is only counted.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

  static int64_t open_count();

 private:
  uint64_t id_ = 0;
};

}  // namespace quern

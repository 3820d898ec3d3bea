#include <string>

#include <gtest/gtest.h>

#include <quern/core/device.h>

#include "options.h"

namespace quern::testing {

void apply_flags(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  set_default_device(Device::cpu);
  for (int i = 1; i < argc; ++i) {
    const std::string flag = argv[i];
    if (flag == "--device=cuda") {
      set_default_device(Device::cuda);
    } else if (flag == "--stress") {
      settings().stress = true;
    } else if (flag == "--exact-allocations") {
      settings().exact_allocations = true;
    } else if (flag.starts_with("--threads=")) {
      settings().cpu_threads = std::stoi(flag.substr(flag.find('=') + 1));
    } else {
      require(flag == "--device=cpu", "unknown flag {}", flag);
    }
  }
}

}  // namespace quern::testing

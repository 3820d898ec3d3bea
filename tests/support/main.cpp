// Every test program takes --device=cpu|cuda, --threads=N, --stress and --exact-allocations, and GoogleTest's flags.
#include <string>

#include <gtest/gtest.h>

#include <quern/core/device.h>

namespace quern {
namespace {

void apply_flags(int argc, char** argv) {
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
      require(flag == "--device=cpu" || flag == "--help", "unknown flag {}", flag);
    }
  }
}

}  // namespace
}  // namespace quern

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  try {
    quern::apply_flags(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 2;
  }
  return RUN_ALL_TESTS();
}

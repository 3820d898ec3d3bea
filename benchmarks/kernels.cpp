// Times each kernel of a training step against its floor: the longer of its bytes at the rate of a large copy, and its
// operations at the rate of a large matrix product. Operands that fit in a cache can beat it.
#include <algorithm>
#include <chrono>
#include <map>
#include <span>

#include <fmt/ranges.h>

#include <quern/core/graph.h>

#include "kernel_cases.h"

namespace quern::benchmarks {
namespace {

constexpr double seconds_for_each = 0.1;
/// Of one replay, beside which the cost of starting it is small.
constexpr double least_replay_seconds = 1e-3;

double seconds_of_replays(const Graph& graph, int64_t count) {
  synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < count; ++i) graph.replay();
  synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(count);
}

double seconds_of(const Work& work) {
  work.launch();  // libraries choose their algorithms now
  const double once = seconds_of_replays(Graph(default_device(), work.launch), 1);
  const auto launches = static_cast<int64_t>(least_replay_seconds / once) + 1;
  const Graph graph(default_device(), [&] {
    for (int64_t i = 0; i < launches; ++i) work.launch();
  });
  const auto replays = static_cast<int64_t>(seconds_for_each / seconds_of_replays(graph, 1)) + 1;
  return seconds_of_replays(graph, replays) / static_cast<double>(launches);
}

double bytes_of(const Work& work) {
  int64_t bytes = 0;
  for (const Tensor& x : work.moved) bytes += x ? x.byte_count() : 0;
  return static_cast<double>(bytes);
}

/// For each second.
struct Rates {
  double bytes = 0;
  std::map<DType, double> operations;
};

Rates measure_rates() {
  const Work copy = large_copy();
  Rates rates{bytes_of(copy) / seconds_of(copy)};
  fmt::print("{}: copy {:.0f} GB/s", device_name(default_device()), rates.bytes / 1e9);
  for (const DType dtype : product_dtypes()) {
    const Work product = large_product(dtype);
    rates.operations[dtype] = product.operations / seconds_of(product);
    fmt::print(", {} product {:.4g} TFLOP/s", dtype, rates.operations[dtype] / 1e12);
  }
  return rates;
}

void run(std::span<const std::string> words) {
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [&](const Case& each) {
    return std::ranges::any_of(words, [&](const std::string& word) { return !each.name.contains(word); });
  });
  if (cases.empty()) reject("no case has all of these words in its name: {}", fmt::join(words, " "));

  const Rates rates = measure_rates();
  fmt::print("\n\n{:46} {:>9} {:>9} {:>9} {:>7} {:>8}\n", "", "us", "floor", "of floor", "GB/s", "TFLOP/s");
  for (const Case& each : cases) {
    const Work work = each.prepare();
    const double seconds = seconds_of(work);
    const double arithmetic = work.operations > 0 ? work.operations / rates.operations.at(work.dtype) : 0;
    const double least = std::max(bytes_of(work) / rates.bytes, arithmetic);
    fmt::print("{:46} {:9.1f} {:9.1f} {:8.2f}x {:7.0f} {:8.4g}\n", each.name, 1e6 * seconds, 1e6 * least,
               seconds / least, bytes_of(work) / seconds / 1e9, work.operations / seconds / 1e12);
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace quern::benchmarks

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    if (std::ranges::contains(words, "--help")) {
      fmt::print("usage: kernels [WORD...]\nTimes the cases whose names hold every word, such as: llama e4m3\n");
    } else {
      quern::benchmarks::run(words);
    }
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}

#include <algorithm>
#include <exception>
#include <vector>

#include <omp.h>

#include <quern/core/cpu/parallel.h>
#include <quern/core/device.h>
#include <quern/core/portable.h>

namespace quern::cpu {
namespace {

int64_t items_per_chunk(int64_t cost) { return ceil_div(chunk_cost, std::max<int64_t>(cost, 1)); }

}  // namespace

void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t items = items_per_chunk(cost);
  const int64_t chunks = ceil_div(count, items);
  const auto run = [&](int64_t chunk) { body(chunk * items, std::min(count, (chunk + 1) * items)); };
  const int threads = settings().cpu_threads;
  if (chunks < 2 || threads == 1 || omp_in_parallel() != 0) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) run(chunk);
    return;
  }

  std::exception_ptr error;  // one that left the region would end the process
#pragma omp parallel for schedule(static) num_threads(threads > 0 ? threads : omp_get_max_threads())
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    try {
      run(chunk);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

void parallel_sum(int64_t count, int64_t cost, std::span<float> total,
                  const std::function<void(int64_t, int64_t, float*)>& body) {
  constexpr int64_t max_groups = 64;
  const int64_t items = std::max(items_per_chunk(cost), ceil_div(count, max_groups));
  const int64_t groups = ceil_div(count, items);
  const int64_t width = std::ssize(total);
  std::ranges::fill(total, 0.F);
  if (groups == 1) {
    body(0, count, total.data());
    return;
  }

  const int64_t stride = round_up(width, 16) + 16;  // no two threads write one cache line
  std::vector<float> partials(groups * stride);
  parallel_for(groups, chunk_cost, [&](int64_t group, int64_t /*end*/) {
    body(group * items, std::min(count, (group + 1) * items), partials.data() + group * stride);
  });
  for (int64_t group = 0; group < groups; ++group) add_to(total.data(), partials.data() + group * stride, width);
}

}  // namespace quern::cpu

#include <algorithm>
#include <cmath>
#include <limits>

#include <quern/core/error.h>
#include <quern/dist/pipeline/partition.h>

namespace quern::dist {
namespace {

struct Cut {
  double score;
  std::vector<int64_t> bounds;
};

/// The cut of the lowest score, where `extend(score, cost)` scores a cut with one more run. The first run has at least
/// `shortest_first` links.
Cut best_cut(std::span<const double> costs, int64_t chunks, int64_t shortest_first, const auto& extend) {
  struct Prefix {
    double score = std::numeric_limits<double>::infinity();
    int64_t last_run = 0;
  };
  const int64_t links = std::ssize(costs);
  // best[c][end] cuts the first `end` links into c runs.
  std::vector best(chunks + 1, std::vector<Prefix>(links + 1));
  best[0][0].score = 0;
  for (int64_t chunk = 1; chunk <= chunks; ++chunk) {
    for (int64_t end = shortest_first; end <= links; ++end) {
      double cost = 0;
      for (int64_t begin = end - 1; begin >= 0; --begin) {
        cost += costs[begin];
        const double score = extend(best[chunk - 1][begin].score, cost);
        // A tie goes to the longer last run, as early stages hold the most microbatches.
        if (score <= best[chunk][end].score) best[chunk][end] = {score, begin};
      }
    }
  }
  std::vector<int64_t> bounds(chunks + 1, links);
  for (int64_t chunk = chunks; chunk > 0; --chunk) bounds[chunk - 1] = best[chunk][bounds[chunk]].last_run;
  return {best[chunks][links].score, bounds};
}

}  // namespace

std::vector<int64_t> partition(std::span<const double> costs, int64_t chunks) {
  require(chunks >= 1 && chunks <= std::ssize(costs), "partition: cannot cut {} links into {} chunks", costs.size(),
          chunks);
  for (const double cost : costs) {
    require(std::isfinite(cost) && cost >= 0, "partition: a cost must be finite and not negative, but is {}", cost);
  }
  const int64_t shortest_first = costs.front() == 0 && std::ssize(costs) > chunks ? 2 : 1;
  const double largest =
      best_cut(costs, chunks, shortest_first, [](double score, double cost) { return std::max(score, cost); }).score;
  const auto sum_of_squares = [&](double score, double cost) {
    return cost <= largest ? score + cost * cost : std::numeric_limits<double>::infinity();
  };
  return best_cut(costs, chunks, shortest_first, sum_of_squares).bounds;
}

}  // namespace quern::dist

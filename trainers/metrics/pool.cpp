#include <algorithm>
#include <cmath>
#include <numeric>

#include <nlohmann/json.hpp>

#include <quern/trainers/metrics/metrics.h>
#include <quern/trainers/metrics/pool.h>

namespace quern::trainers {

std::map<std::string, double> pool_metrics(const std::map<std::string, double>& given, const dist::World& world) {
  for (const auto& [name, value] : given) {
    require(name != "step" && !std::ranges::contains(scalars_of({}), name, &TaggedValue::tag),
            "a callback logs {}, which is a metric of train's own", name);
  }
  std::map<std::string, std::vector<double>> all;
  for (const std::string& text : world.share(nlohmann::json(given).dump())) {
    const auto ranks_own = nlohmann::json::parse(text);
    for (const auto& [name, value] : ranks_own.items())
      all[name].push_back(value.is_null() ? NAN : value.get<double>());
  }
  std::map<std::string, double> means;
  for (const auto& [name, values] : all)
    means[name] = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  return means;
}

}  // namespace quern::trainers

#include <algorithm>
#include <map>
#include <numeric>
#include <string_view>
#include <tuple>

#include <fmt/ranges.h>

#include <quern/trainers/config/keys.h>
#include <quern/trainers/config/suggest.h>

namespace quern::trainers {
namespace {

/// Insertions, deletions, replacements and swaps of neighbours, within the length that a key can have.
size_t edit_distance(std::string_view a, std::string_view b) {
  a = a.substr(0, 100);
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] =
          std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

/// Nothing for names that are unrelated. One that holds the other, as max_steps does steps, counts as a typo.
std::optional<size_t> name_distance(std::string name, const std::string& right) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const size_t distance = edit_distance(name, right);
  const bool nested = name.contains(right) || right.contains(name);
  if (nested && std::min(name.size(), right.size()) >= 4) return std::min<size_t>(distance, 2);
  return distance <= std::max<size_t>(1, name.size() / 3) ? std::optional(distance) : std::nullopt;
}

}  // namespace

std::optional<std::string> nearest_key(const std::string& path, const std::vector<std::string>& known) {
  std::map<std::tuple<size_t, bool, size_t>, std::string> ranked;
  for (const std::string& key : known) {
    if (const auto distance = name_distance(name_of(path), name_of(key))) {
      ranked.emplace(std::tuple(*distance, section_of(key) != section_of(path), edit_distance(path, key)), key);
    }
  }
  return ranked.empty() ? std::nullopt : std::optional(ranked.begin()->second);
}

void reject_unknown_key(const std::string& origin, const std::string& path, const std::vector<std::string>& known) {
  const auto nearest = nearest_key(path, known);
  std::string message = fmt::format("{}: {} is not a key.", origin, path);
  if (nearest) message += fmt::format(" Did you mean {}?", *nearest);

  std::string section = section_of(path);
  if (!std::ranges::contains(known, section)) section.clear();
  if (!nearest || (!section.empty() && section_of(*nearest) != section)) {
    std::vector<std::string> names;
    for (const std::string& key : known) {
      if (section_of(key) == section) names.push_back(name_of(key));
    }
    message +=
        fmt::format(" The {} are {}.", section.empty() ? "sections" : "keys of " + section, fmt::join(names, ", "));
  }
  throw InputError(message);
}

}  // namespace quern::trainers

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <ranges>

#include <quern/core/error.h>
#include <quern/dist/comm/agreement.h>

namespace quern::dist {
namespace {

using Lines = std::vector<std::string>;

struct Digest {
  size_t call = 0;
  size_t details = 0;
  int32_t group = 0;
  int32_t flag = 0;
};

std::vector<Digest> share(Channel& channel, const Digest& own) {
  std::vector<Digest> all;
  for (const std::string& bytes : channel.share({reinterpret_cast<const char*>(&own), sizeof own}))
    std::memcpy(&all.emplace_back(), bytes.data(), sizeof own);
  return all;
}

std::optional<std::pair<int, int>> find_quarrel(const std::vector<Digest>& digests) {
  std::map<int32_t, int> first_of_group;
  for (int rank = 0; rank < std::ssize(digests); ++rank) {
    const Digest& own = digests[rank];
    if (own.call != digests[0].call) return {{0, rank}};
    const int peer = first_of_group.try_emplace(own.group, rank).first->second;
    if (own.details != digests[peer].details) return {{peer, rank}};
  }
  return std::nullopt;
}

Lines lines_of(const std::string& text) { return text | std::views::split('\n') | std::ranges::to<Lines>(); }

}  // namespace

bool agree_over(Channel& channel, int rank, const Statement& statement) {
  std::string details;
  for (const std::string& line : statement.details) details += '\n' + line;
  const std::string call = fmt::format("{0}\n{0}{1}", statement.call, statement.subject);
  const std::hash<std::string> hash;
  const auto digests = share(channel, {hash(call), hash(details), statement.group, statement.flag ? 1 : 0});
  const auto quarrel = find_quarrel(digests);
  if (!quarrel) return std::ranges::any_of(digests, &Digest::flag);

  const auto [a, b] = *quarrel;
  const bool speaks = channel.rank() == a || channel.rank() == b;
  const int first = rank - channel.rank();
  const std::vector<std::string> texts = channel.share(speaks ? call + details : "");
  const Lines of_a = lines_of(texts[a]);
  const Lines of_b = lines_of(texts[b]);
  const auto [at_a, at_b] = std::ranges::mismatch(of_a, of_b);
  fail("the ranks disagree: rank {} {}, where rank {} {}", first + a, at_a != of_a.end() ? *at_a : "has no more",
       first + b, at_b != of_b.end() ? *at_b : "has no more");
}

}  // namespace quern::dist

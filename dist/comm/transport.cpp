#include <algorithm>

#include <quern/dist/comm/transport.h>

namespace quern::dist {

Communicator& Transport::group(const std::vector<int>& members, std::string_view stream) {
  const Stream queue = Stream::named(stream, device);
  Communicator*& known = groups_[{members, queue.index()}];
  if (known != nullptr) return *known;
  require(std::ranges::count(members, rank) == 1 && std::ranges::min(members) >= 0 && std::ranges::max(members) < size,
          "a group must hold the calling rank, {}, once, and only ranks below {}", rank, size);
  const auto position = static_cast<int>(std::ranges::find(members, rank) - members.begin());
  auto made = members.size() > 1 ? connect(members, position, queue)
                                 : make_modelled_communicator(0, 1, queue, {.latency_us = 0, .multiprocessors = 0});
  known = communicators_.emplace_back(std::move(made)).get();
  return *known;
}

Channel& Transport::channel(std::string_view name) {
  std::unique_ptr<Channel>& known = channels_[std::string(name)];
  if (known) return *known;
  agree({fmt::format("opens the channel {}", name)});
  known = open(name);
  return *known;
}

}  // namespace quern::dist

#include <algorithm>

#include <quern/core/runtime/holds.h>

namespace quern::runtime {

void Holds::add(Mark collective, int multiprocessors, double microseconds) {
  // A stream runs one collective at a time, so its backlog is one hold.
  auto backlog = std::ranges::find(holds_, collective.stream, [](const Hold& hold) { return hold.collective.stream; });
  if (backlog == holds_.end()) backlog = holds_.emplace(backlog);
  *backlog = {collective, multiprocessors, backlog->end_us + microseconds};
}

int Holds::during(double microseconds, std::span<const Ticket> awaited) {
  std::erase_if(holds_, [&](const Hold& hold) {
    return hold.end_us <= 0 || awaited[hold.collective.stream] >= hold.collective.ticket;
  });
  int held = 0;
  for (Hold& hold : holds_) {
    // Waiting out a short hold costs less than running a long kernel on fewer multiprocessors.
    constexpr double negligible = 0.05;
    if (hold.end_us > negligible * microseconds) held += hold.multiprocessors;
    hold.end_us = std::max(hold.end_us - microseconds, 0.0);
  }
  return held;
}

}  // namespace quern::runtime

#include <algorithm>
#include <ranges>

#include <quern/core/graph.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

constexpr std::string_view world_stream = "world";

}  // namespace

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
  if (members.size() > 1) {
    known->set_check([this, first = members.front(), is_world = stream == world_stream](Statement statement) {
      if (skips_checks_) return;
      statement.group = first;
      is_world ? agree(statement) : agree_in_stage(std::move(statement));
    });
  }
  return *known;
}

Communicator& Transport::everyone() {
  return group(std::views::iota(0, size) | std::ranges::to<std::vector>(), world_stream);
}

Channel& Transport::channel(std::string_view name) {
  std::unique_ptr<Channel>& known = channels_[std::string(name)];
  if (known) return *known;
  agree({fmt::format("opens the channel {}", name)});
  known = open(name);
  return *known;
}

bool Transport::agree(const Statement& statement) {
  require(stage_.empty(), "rank {} {} inside a pipeline, whose other stages are elsewhere; do that between steps", rank,
          statement.call);
  return agree_in_stage(statement);
}

bool Transport::agree_in_stage(Statement statement) {
  if (size == 1) return statement.flag;
  require(!alone_, "rank {} {} inside dist::together, whose work must not involve other ranks", rank, statement.call);
  require(!left_pipeline_, "rank {} {}, but an error has ended its part of a pipeline, where other stages may wait",
          rank, statement.call);
  if (Graph::capturing()) statement.subject += " while it captures a graph";
  const bool flag = compare(statement, stage_);
  if (Graph::capturing()) agree_on_replays(statement);
  return flag;
}

/// A replay runs host code only at its start and at its cuts, so those are where a rank can stray.
void Transport::agree_on_replays(const Statement& next) {
  const auto agreement = [this](Statement statement) {
    return [self = shared_from_this(), statement = std::move(statement)] {
      self->agree_in_stage(statement);
      ++self->graph_events_;
    };
  };
  if (checked_cuts_.first != Graph::epoch()) {
    checked_cuts_ = {Graph::epoch(), 0};
    ++graph_events_;
    Graph::before_replay(agreement({.call = "replays a graph", .subject = fmt::format(", number {}", next_number())}));
  }
  if (compare({.call = "counts its cuts", .flag = Graph::cuts() > checked_cuts_.second}, stage_))
    Graph::cut(agreement({.call = "replays a graph, in which it " + next.call}));
  checked_cuts_.second = Graph::cuts();
}

int64_t Transport::epoch() const { return 2 * graph_events_ + (Graph::capturing() ? 1 : 0); }

void Transport::run_alone(const std::function<void()>& work) {
  const Override alone(alone_, true);
  work();
}

void Transport::run_apart(const std::vector<int>& stage, const std::function<void()>& work) {
  const Override apart(stage_, stage);
  try {
    work();
    agree_in_stage({"has queued all of its stage's work"});
  } catch (...) {
    left_pipeline_ = true;
    throw;
  }
}

}  // namespace quern::dist

#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include <quern/core/io/atomic_file.h>
#include <quern/trainers/metrics/timeline.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

/// Each pass of a pair has its own thread, and so its own stack of calls.
thread_local std::vector<std::string> calls;

nn::Hooks::Hook enter(bool backward) {
  return [backward](nn::Call& call) {
    const char* forward = call.phase == Phase::recomputation ? "recompute" : "forward";
    calls.push_back(
        fmt::format("{} {}: {}", backward ? "backward" : forward, call.microbatch.index, call.module.label()));
  };
}

json slice(const std::string& name, const TraceEvent& first, const TraceEvent& last, int rank, size_t track) {
  return {{"ph", "X"},   {"name", name}, {"ts", first.start_us}, {"dur", last.end_us - first.start_us},
          {"pid", rank}, {"tid", track}};
}

}  // namespace

Timeline::Timeline(nn::ModuleBase& model, Device device)
    : trace_(device, [] { return calls.empty() ? "" : calls.back(); }) {
  const auto leave = [](nn::Call& /*call*/) { calls.pop_back(); };
  for (nn::ModuleBase* module : model.modules()) {
    hooks_.push_back(module->add_hooks({.pre_forward = enter(false),
                                        .post_forward = leave,
                                        .pre_backward = enter(true),
                                        .post_backward = leave,
                                        .capturable = true,
                                        .sees_gradients = false,
                                        .outermost = true}));
  }
}

Timeline::~Timeline() { std::ranges::for_each(hooks_, &nn::HookHandle::remove); }

void Timeline::write(const std::filesystem::path& path, int rank) const {
  std::map<std::string, std::vector<TraceEvent>> streams;
  for (const TraceEvent& event : trace_.events()) streams[event.stream].push_back(event);

  json entries = json::array();
  for (size_t track = 0; const auto& [stream, events] : streams) {
    entries.push_back(
        {{"ph", "M"}, {"name", "thread_name"}, {"pid", rank}, {"tid", ++track}, {"args", {{"name", stream}}}});
    // Launches in a row from one call stand under one slice that names it.
    for (auto first = events.begin(); first != events.end();) {
      const auto end =
          std::find_if(first, events.end(), [&](const TraceEvent& event) { return event.label != first->label; });
      if (!first->label.empty()) entries.push_back(slice(first->label, *first, *std::prev(end), rank, track));
      for (; first != end; ++first) {
        entries.emplace_back(slice(first->name, *first, *first, rank, track))["args"] = {{"call", first->label}};
      }
    }
  }
  write_file(path, json{{"traceEvents", entries}}.dump());
}

}  // namespace quern::trainers

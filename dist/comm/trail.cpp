#include <atomic>
#include <mutex>

#include <quern/core/runtime/runtime.h>
#include <quern/dist/comm/communicator.h>
#include <quern/dist/comm/trail.h>

namespace quern::dist {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<const Trail*> trails;
  std::atomic<int> watchers = 0;
  std::atomic<int64_t> issued = 0;
};

// Never destroyed: a World in static storage may outlive any static that is.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

}  // namespace

Trail::Trail(std::string group, Device device) : Trail(std::move(group), device, false) {}

Trail::Trail(std::string group) : Trail(std::move(group), Device::cpu, true) {}

Trail::Trail(std::string group, Device device, bool on_host)
    : group_(std::move(group)),
      device_(device),
      on_host_(on_host),
      mark_(runtime::Runtime::of(device).backend().allocate_on_host(sizeof(int32_t))) {
  mark() = 0;
  const std::scoped_lock lock(registry().mutex);
  registry().trails.push_back(this);
}

Trail::~Trail() {
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().trails, this);
}

int32_t Trail::number_of(const std::string& collective) {
  ++registry().issued;
  const std::scoped_lock lock(registry().mutex);
  const auto [entry, is_new] = numbers_.try_emplace(collective, collectives_.size());
  if (is_new) collectives_.push_back(collective);
  return entry->second;
}

std::function<void()> Trail::marked(const char* collective, std::function<void()> work) {
  if (registry().watchers == 0) return work;
  const int32_t number = number_of(fmt::format("{} {}, {}", collective, group_, current_place()));
  runtime::Backend& backend = runtime::Runtime::of(device_).backend();
  return [before = backend.store(number, mark()), work = std::move(work), after = backend.store(-number, mark())] {
    before();
    work();
    after();
  };
}

void Trail::follow(std::string_view collective, const std::function<void()>& wait) {
  const int32_t number = number_of(fmt::format("{} {}", collective, group_));
  std::atomic_ref{mark()}.store(number);
  wait();
  std::atomic_ref{mark()}.store(-number);
}

std::shared_ptr<void> Trail::watch() {
  ++registry().watchers;
  return {&registry(), [](Registry* watched) { --watched->watchers; }};
}

std::vector<Trail::Position> Trail::positions() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<Position> all;
  for (const Trail* trail : registry().trails) {
    const int32_t number = std::atomic_ref(trail->mark());
    all.push_back({trail->collectives_.at(std::abs(number)), number > 0, trail->on_host_});
  }
  return all;
}

int64_t Trail::issued() { return registry().issued; }

}  // namespace quern::dist

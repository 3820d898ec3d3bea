#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include <quern/dist/comm/transport.h>
#include <quern/dist/launcher.h>
#include <quern/dist/world.h>

namespace quern::dist {
namespace {

class ModelledChannel final : public Channel {
 public:
  using Channel::Channel;

  std::vector<std::string> share(const std::string& text) override { return std::vector(size(), text); }
  uint32_t vote(uint32_t flags) override { return flags; }
  void nudge(int /*rank*/) override {}
  std::optional<int> nudged_by() override { return std::nullopt; }
};

class ModelledTransport final : public Transport {
 public:
  explicit ModelledTransport(const LinkModel& link) : link_(link) {}

 private:
  std::unique_ptr<Channel> open(std::string_view /*name*/) override {
    return std::make_unique<ModelledChannel>(rank, size);
  }

  std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) override {
    return make_modelled_communicator(position, static_cast<int>(members.size()), stream, link_);
  }

  LinkModel link_;
};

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
  return *known;
}

Channel& Transport::channel(std::string_view name) {
  std::unique_ptr<Channel>& known = channels_[std::string(name)];
  if (!known) known = open(name);
  return *known;
}

int World::rank() const { return transport_->rank; }

int World::size() const { return transport_->size; }

Device World::device() const { return transport_->device; }

Communicator& World::group(const std::vector<int>& members, std::string_view stream) const {
  return transport_->group(members, stream);
}

Communicator& World::everyone() const {
  std::vector<int> members(size());
  std::iota(members.begin(), members.end(), 0);
  return group(members, "world");
}

Channel& World::channel(std::string_view name) const { return transport_->channel(name); }

void World::agree(const Statement& statement) const { transport_->agree(statement); }

void World::abort(int status) const {
  std::fflush(nullptr);
  transport_->end_other_ranks(status);
  std::_Exit(status);
}

World init(Device device) {
  static std::weak_ptr<Transport> running;
  set_default_device(device);
  // Starting MPI takes a third of a second, which a lone process should not pay.
  if (!has_launcher()) return alone(device);
  auto transport = running.lock();
  if (!transport) running = transport = make_mpi_transport();
  if (transport->device != device) {
    require(!transport->has_groups(), "dist::init: this job already communicates on {}", transport->device);
    if (device == Device::cuda) transport->use_gpu();
    transport->device = device;
  }
  return World(transport);
}

World alone(Device device) { return modelled_world(0, 1, {}, device); }

World modelled_world(int rank, int size, const LinkModel& link, Device device) {
  require(rank >= 0 && rank < size, "there is no rank {} of {}", rank, size);
  require(link.bytes_per_second > 0 && link.latency_us >= 0 && link.multiprocessors >= 0,
          "a link needs a positive bandwidth, and no negative latency or multiprocessor count");
  const auto transport = std::make_shared<ModelledTransport>(link);
  transport->rank = rank;
  transport->size = size;
  transport->device = device;
  return World(transport);
}

}  // namespace quern::dist

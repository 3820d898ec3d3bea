#include <cstdio>
#include <cstdlib>

#include <quern/dist/comm/transport.h>
#include <quern/dist/launcher.h>
#include <quern/dist/world.h>

namespace quern::dist {
namespace {

std::weak_ptr<Transport> running;

}  // namespace

int World::rank() const { return transport_->rank; }

int World::size() const { return transport_->size; }

Device World::device() const { return transport_->device; }

std::vector<std::string> World::share(const std::string& text) const {
  agree({"shares a text"});
  return transport_->channel("main").share(text);
}

bool World::agree(const Statement& statement) const { return transport_->agree(statement); }

void World::abort(int status) const {
  std::fflush(nullptr);
  transport_->end_other_ranks(status);
  std::_Exit(status);
}

void together(const World& world, const std::function<void()>& work) {
  world.agree({"calls together"});
  together(world.transport().channel("main"), [&] { world.transport().run_alone(work); });
}

World init(Device device) {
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

int job_size() {
  const auto transport = running.lock();
  return transport ? transport->size : 1;
}

World alone(Device device) { return modelled_world(0, 1, {}, device); }

World modelled_world(int rank, int size, const LinkModel& link, Device device) {
  require(rank >= 0 && rank < size, "there is no rank {} of {}", rank, size);
  require(link.bytes_per_second > 0 && link.latency_us >= 0 && link.multiprocessors >= 0,
          "a link needs a positive bandwidth, and no negative latency or multiprocessor count");
  const auto transport = make_modelled_transport(link);
  transport->rank = rank;
  transport->size = size;
  transport->device = device;
  return World(transport);
}

}  // namespace quern::dist

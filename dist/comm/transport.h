#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <quern/dist/world.h>

namespace quern::dist {

/// What stands behind a World.
class Transport {
 public:
  virtual ~Transport() = default;

  Communicator& group(const std::vector<int>& members, std::string_view stream);
  bool has_groups() const { return !groups_.empty(); }
  Channel& channel(std::string_view name);
  /// These two have nobody to reach where one process plays all the ranks.
  virtual bool agree(const Statement& statement) { return statement.flag; }
  virtual void end_other_ranks(int /*status*/) {}
  /// All ranks call it, before any group is made.
  virtual void use_gpu() {}

  int rank = 0;
  int size = 1;
  Device device = Device::cpu;
  bool apart = false;
  int64_t numbers_given = 0;

 protected:
  void disconnect() {
    while (!communicators_.empty()) communicators_.pop_back();
    channels_.clear();
  }

 private:
  virtual std::unique_ptr<Channel> open(std::string_view name) = 0;
  /// `position` is this rank's among two or more members.
  virtual std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) = 0;

  /// In the order of making, which is the same on all their members.
  std::vector<std::unique_ptr<Communicator>> communicators_;
  std::map<std::string, std::unique_ptr<Channel>> channels_;
  std::map<std::pair<std::vector<int>, int>, Communicator*> groups_;
};

std::shared_ptr<Transport> make_mpi_transport();
std::shared_ptr<Transport> make_modelled_transport(const LinkModel& link);
/// With one rank and no latency it is the real thing.
std::unique_ptr<Communicator> make_modelled_communicator(int rank, int size, Stream stream, const LinkModel& link);

}  // namespace quern::dist

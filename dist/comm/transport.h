#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <quern/core/scope_exit.h>
#include <quern/dist/comm/channel.h>
#include <quern/dist/comm/communicator.h>

namespace quern::dist {

/// What stands behind a World. No collective is launched, and no graph that holds one is replayed, before the hosts
/// have agreed on it. So a rank that strays gets an error, and leaves no device waiting.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  virtual ~Transport() = default;

  /// The communicator of these ranks, in this order, on the stream of that name. The first call for it waits for
  /// all the members. When one rank starts a collective in its group, all others must start the same in theirs.
  Communicator& group(const std::vector<int>& members, std::string_view stream);
  Communicator& everyone();
  bool has_groups() const { return !groups_.empty(); }
  /// The first call for a name waits for all the ranks.
  Channel& channel(std::string_view name);

  /// See World::agree. It is refused while the ranks are apart.
  bool agree(const Statement& statement);
  /// The same, but while the ranks are apart, among those of this stage.
  bool agree_in_stage(Statement statement);
  /// Runs `work`, in which each stage of a pipeline goes its own way. `stage` lists the ranks of this one.
  /// If it throws, so does every later agreement.
  void run_apart(const std::vector<int>& stage, const std::function<void()>& work);
  /// Runs `work`, in which every agreement is refused.
  void run_alone(const std::function<void()>& work);
  /// If `skip`, collectives start unchecked while the result lives: for those that only some groups have.
  [[nodiscard]] Override<bool> skip_checks(bool skip) { return {skips_checks_, skip}; }
  /// Like Graph::epoch, but moved only by graphs that all ranks have.
  int64_t epoch() const;
  /// Counts from 1, alike on all ranks, for telling things apart in statements.
  int64_t next_number() { return ++numbers_given_; }

  virtual void end_other_ranks(int /*status*/) {}
  /// All ranks call it, before any group is made.
  virtual void use_gpu() {}

  int rank = 0;
  int size = 1;
  Device device = Device::cpu;

 protected:
  void disconnect() {
    while (!communicators_.empty()) communicators_.pop_back();
    channels_.clear();
  }

 private:
  /// `among` is empty for all ranks. There is nobody to reach where one process plays them all.
  virtual bool compare(const Statement& statement, const std::vector<int>& /*among*/) { return statement.flag; }
  virtual std::unique_ptr<Channel> open(std::string_view name) = 0;
  /// `position` is this rank's among two or more members.
  virtual std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) = 0;

  void agree_on_replays(const Statement& next);

  std::vector<int> stage_;  ///< empty unless the ranks are apart
  bool left_pipeline_ = false;
  bool alone_ = false;
  bool skips_checks_ = false;
  int64_t graph_events_ = 0;
  std::pair<int64_t, int64_t> checked_cuts_{-1, 0};  ///< a capture's epoch, and its cuts at the latest statement
  int64_t numbers_given_ = 0;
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

#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <quern/core/scope_exit.h>
#include <quern/dist/channel.h>
#include <quern/dist/communicator.h>

namespace quern::dist {

class Transport;

/// What a rank is doing, in lines that go on from "rank 3".
struct Statement {
  std::string call;                  ///< all ranks must have the same
  std::vector<std::string> details;  ///< those of one group must
  int group = 0;
  std::string subject;  ///< such as "in sharded model 2"; all must have the same
  bool flag = false;    ///< the ranks may differ in this
};

/// All the ranks of a job. It is a handle, and the job's connections close with the last copy.
class World {
 public:
  explicit World(std::shared_ptr<Transport> transport) : transport_(std::move(transport)) {}

  int rank() const;
  int size() const;
  Device device() const;

  /// The communicator of these ranks, in this order, on the stream of that name. The first call for it waits for
  /// all the members. Nothing compares their calls; for that, see <quern/dist/collectives.h>.
  Communicator& group(const std::vector<int>& members, std::string_view stream) const;
  Communicator& everyone() const;

  /// The first call for a name waits for all the ranks.
  Channel& channel(std::string_view name = "main") const;
  /// Every rank's text, by rank. This is between hosts, and waits for them.
  std::vector<std::string> share(const std::string& text) const;
  /// Fails on all ranks, with the first line in which two differ, where they would go on to hang or to sum the wrong
  /// things. It waits for the other hosts, but for no device. Leaving the job counts as a statement too.
  /// Gives whether any rank has raised its flag.
  bool agree(const Statement& statement) const;
  /// Says, while the result lives, whether the ranks are at different points of a pipeline. Then `agree` is refused.
  [[nodiscard]] Override<bool> set_apart(bool apart) const;
  /// Counts from 1, alike on all ranks, for telling things apart in statements.
  int64_t next_number() const;
  /// Ends every rank now.
  [[noreturn]] void abort(int status) const;

 private:
  std::shared_ptr<Transport> transport_;
};

void together(const World& world, const std::function<void()>& work);

/// Joins the job that mpirun or srun started, or makes one of a single rank. Chooses this rank's GPU, or its share of
/// the cores, and makes `device` the default. Collectives use NCCL on a GPU and MPI on the CPU.
/// A later call gives the same job, and may change its device until a group has been made.
World init(Device device = default_device());

/// A job of this process alone, whatever launched it.
World alone(Device device = default_device());

/// For benchmarks: this process plays `rank` of `size`. A collective holds its stream for the latency plus its bytes
/// over the bandwidth, and the other ranks' data are copies of this one's. Its timings are modelled, and its losses
/// mean nothing.
World modelled_world(int rank, int size, const LinkModel& link, Device device = default_device());

}  // namespace quern::dist

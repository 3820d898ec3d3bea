#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <quern/core/device.h>

namespace quern::dist {

class Transport;

/// What a rank is doing, in lines that go on from "rank 3".
struct Statement {
  std::string call;                  ///< all ranks must have the same
  std::vector<std::string> details;  ///< those of one group must
  int group = 0;
  std::string subject;  ///< such as " in sharded model 2"; all must have the same
  bool flag = false;    ///< the ranks may differ in this
};

/// What a collective is expected to cost.
struct LinkModel {
  double bytes_per_second = 200e9;  ///< that one rank can send
  double latency_us = 10;
  int multiprocessors = 8;  ///< that a collective keeps from other kernels
};

/// All the ranks of a job. It is a handle, and the job's connections close with the last copy.
class World {
 public:
  explicit World(std::shared_ptr<Transport> transport) : transport_(std::move(transport)) {}

  int rank() const;
  int size() const;
  Device device() const;

  /// Every rank's text, by rank. This is between hosts, and waits for them.
  std::vector<std::string> share(const std::string& text) const;
  /// Fails on all ranks, with the first line in which two differ, where they would go on to hang or to sum the wrong
  /// things. It waits for the other hosts, but for no device. Leaving the job counts as a statement too.
  /// Gives whether any rank has raised its flag.
  bool agree(const Statement& statement) const;
  /// Ends every rank now.
  [[noreturn]] void abort(int status) const;

  /// For Quern's own parts. A model or a loop communicates through <quern/dist/collectives.h>.
  Transport& transport() const { return *transport_; }

 private:
  std::shared_ptr<Transport> transport_;
};

/// Runs `work`, which must not communicate, on all ranks. If it throws on any, the same Error or InputError is thrown
/// on all; it names the rank unless all had it.
void together(const World& world, const std::function<void()>& work);

/// Joins the job that mpirun or srun started, or makes one of a single rank. Chooses this rank's GPU, or its share of
/// the cores, and makes `device` the default. Collectives use NCCL on a GPU and MPI on the CPU.
/// A later call gives the same job, and may change its device until a group has been made.
World init(Device device = default_device());

/// The size of the job that `init` has joined, or 1 if none is open.
int job_size();

/// A job of this process alone, whatever launched it.
World alone(Device device = default_device());

/// For benchmarks: this process plays `rank` of `size`. A collective holds its stream for the latency plus its bytes
/// over the bandwidth, and the other ranks' data are copies of this one's. Its timings are modelled, and its losses
/// mean nothing.
World modelled_world(int rank, int size, const LinkModel& link, Device device = default_device());

}  // namespace quern::dist

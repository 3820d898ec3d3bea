#pragma once

#include <quern/core/view.h>
#include <quern/dist/comm/communicator.h>
#include <quern/dist/comm/trail.h>

namespace quern::dist {

/// Declares each collective to the door, and leaves the call itself to MPI or NCCL.
class LibraryCommunicator : public Communicator {
 public:
  LibraryCommunicator(int rank, int size, Stream stream, const LinkModel& link)
      : Communicator(rank, size, stream, link), trail_(fmt::format("among {} ranks", size), stream.device()) {}

 protected:
  using Sends = std::vector<std::pair<In, int>>;
  using Receives = std::vector<std::pair<Out, int>>;

 private:
  // These run inside a launch.
  virtual void run_all_gather(const In& part, const Out& whole) = 0;
  virtual void run_reduce_scatter(const In& whole, const Out& part) = 0;
  virtual void run_all_reduce(const Out& x, Reduction reduction) = 0;
  virtual void run_exchange(const Sends& sends, const Receives& receives) = 0;

  void launch_all_gather(const Tensor& part, const Tensor& whole) final;
  void launch_reduce_scatter(const Tensor& whole, const Tensor& part) final;
  void launch_all_reduce(const Tensor& x, Reduction reduction) final;
  void launch_exchange(const char* name, const std::vector<Message>& sends, const std::vector<Message>& receives) final;

  Trail trail_;
};

}  // namespace quern::dist

#pragma once

#include <functional>
#include <vector>

#include <quern/core/stream.h>
#include <quern/core/tensor.h>
#include <quern/dist/world.h>

namespace quern::dist {

enum class Reduction : uint8_t { sum, max };

struct Message {
  Tensor tensor;
  int peer = 0;
};

/// Such as "in module layers.0", for saying where a collective is.
std::string current_place();

/// A group of ranks. Every call is a launch on the group's own stream: it returns at once, and the door orders it
/// against whatever else touches its tensors. Tensors must be contiguous, and those that are reduced f32 or i32.
class Communicator {
 public:
  Communicator(int rank, int size, Stream stream, const LinkModel& link)
      : rank_(rank), size_(size), stream_(stream), link_(link) {}
  virtual ~Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Stream stream() const { return stream_; }

  /// Before each collective is launched, `check` gets what this rank is about to do.
  void set_check(std::function<void(Statement)> check) { check_ = std::move(check); }

  /// For these two, `part` may be this rank's part of `whole`.
  void all_gather(const Tensor& part, const Tensor& whole);
  void reduce_scatter(const Tensor& whole, const Tensor& part);
  void all_reduce(const Tensor& x, Reduction reduction = Reduction::sum);
  /// One group of sends, each of which waits for its receiver. Messages between two ranks match in order.
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives, const char* name = "exchange");
  /// Cuts each tensor into one equal part per rank along dimension 0, and gives what the others sent here.
  virtual Tensors all_to_all(const Tensors& outgoing);

 protected:
  const LinkModel& link() const { return link_; }
  /// Of the collective that is being launched, as a ring over the link.
  double expected_us() const { return expected_us_; }

 private:
  virtual void launch_all_gather(const Tensor& part, const Tensor& whole) = 0;
  virtual void launch_reduce_scatter(const Tensor& whole, const Tensor& part) = 0;
  virtual void launch_all_reduce(const Tensor& x, Reduction reduction) = 0;
  virtual void launch_exchange(const char* name, const std::vector<Message>& sends,
                               const std::vector<Message>& receives) = 0;

  void check_parts(const char* op, const Tensor& part, const Tensor& whole) const;
  /// `bytes` are those that cross this rank's link in the busier direction.
  void issue(const char* op, const Tensors& tensors, int64_t bytes, const std::function<void()>& launch);

  int rank_;
  int size_;
  Stream stream_;
  LinkModel link_;
  std::function<void(Statement)> check_;
  double expected_us_ = 0;
};

}  // namespace quern::dist

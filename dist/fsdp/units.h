#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <quern/dist/fsdp/bucket.h>
#include <quern/nn/module.h>

namespace quern::dist {

/// The hooks that gather each unit around its calls, prefetch the next, and reduce its gradients.
class Units {
 public:
  /// Add the root first, even with no buckets.
  void add(nn::ModuleBase& module, std::vector<Bucket> buckets);
  void finish_gradients();
  void mark_gradients_finished();
  void sum_across_stages();

  int64_t gathered() const;
  int64_t peak_gathered() const { return peak_gathered_; }

 private:
  /// A unit stays gathered while any lease on it lives: those of two microbatches, say, and a prefetch.
  using Lease = std::shared_ptr<void>;

  struct Unit {
    std::vector<Bucket> buckets;
    std::weak_ptr<void> lease;
  };

  /// A forward or a backward through the units. One of each can be under way at once.
  struct Walk {
    using Visit = std::pair<size_t, int64_t>;  ///< a unit, and how often this walk has been there before

    std::map<Visit, size_t> followed_by;  ///< as it was last time
    std::map<size_t, int64_t> visits;
    std::optional<Visit> latest;
    Lease prefetched;

    void end();
  };

  void pre_forward(size_t unit, nn::Call& call);
  void post_forward(size_t unit, nn::Call& call);
  void pre_backward(size_t unit, nn::Call& call);
  void post_backward(size_t unit, nn::Call& call);

  Lease enter(size_t unit, Walk& walk, bool insist);
  Lease lease(size_t unit, bool insist);

  std::vector<std::shared_ptr<Unit>> units_;
  Walk forward_;
  Walk backward_;
  /// The latest unit's gradient buffers. Reusing them at once would make the next backward wait for their reduction.
  Tensors being_reduced_;
  int64_t peak_gathered_ = 0;
};

}  // namespace quern::dist

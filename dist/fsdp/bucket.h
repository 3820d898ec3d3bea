#pragma once

#include <quern/dist/comm/transport.h>
#include <quern/nn/flat_parameters.h>

namespace quern::dist {

/// Whom a bucket is shared with. A group of one rank stands for nobody.
struct BucketGroups {
  Communicator& gather;    ///< the ranks that hold the other shards
  Communicator& reduce;    ///< the same ranks, on the stream of the reductions
  Communicator& replicas;  ///< those that hold this same shard, and see other samples
  Communicator& stages;    ///< those that hold it for other pipeline stages, as with tied embeddings
  Transport& transport;
  /// Other ranks of the stage may have no such bucket, so its collectives rest on their agreeing to call the unit.
  bool uneven = false;
};

/// Parameters that are gathered, and whose gradients are reduced, as one flat buffer.
class Bucket {
 public:
  Bucket(nn::FlatParameters flat, const BucketGroups& groups) : flat_(std::move(flat)), groups_(groups) {}

  /// Makes the weights readable. It only gathers if they have changed since it last did, or if it must `insist`.
  void gather(bool insist);
  void release();

  /// Lets backward write the whole gradient.
  void open_gradients();
  /// Starts the reductions that cannot wait for a later microbatch. Returns a buffer that they still read, if any.
  Tensor close_gradients(bool last_microbatch);
  /// After a failed backward: sends nothing, since the other ranks may not.
  void abandon_gradients();
  /// Starts the reductions that are still owed within this stage.
  void finish_gradients();
  /// Says that none is owed.
  void mark_gradients_finished() { owes_sums_ = false; }

  /// Whether other stages train it too. Then it holds one parameter.
  bool spans_stages() const { return groups_.stages.size() > 1 && flat_.trainable(); }
  const std::string& name() const { return flat_.parameters().front().name(); }
  /// All those stages call it, once after their passes.
  void sum_across_stages();

 private:
  void count_totals_once();
  void scatter_whole_gradient();

  nn::FlatParameters flat_;
  BucketGroups groups_;

  Tensor whole_values_;
  std::pair<int64_t, int64_t> gathered_at_{-1, -1};  ///< the parameters' version and the transport's epoch

  Tensor whole_gradient_;
  bool shard_has_sum_ = false;  ///< of earlier backwards, where the whole gradient is not kept
  bool owes_sums_ = false;      ///< some ranks' contributions are still to be added
};

}  // namespace quern::dist

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <quern/core/scope_exit.h>
#include <quern/core/tensor.h>

namespace quern {

enum class Phase : uint8_t { training, evaluation, recomputation };

/// Which part of an optimizer step's batch a pass works on.
struct Microbatch {
  int64_t index = 0;
  int64_t count = 1;
  double share = 1;  ///< of the whole step's samples
  /// Its place among the samples of all ranks, which makes dropout independent of the layout.
  int64_t first_sample = 0;
  int64_t samples = 1;
  bool among_ranks = false;  ///< its share and its draws allow for the other ranks

  bool is_last() const { return index + 1 == count; }
};

/// One module call in progress. Its random keys follow from the calls above it, and from nothing that ran beside it.
struct Frame {
  std::string_view path;
  uint64_t key = 0;
  uint64_t draws = 0;
  std::map<uint64_t, uint64_t> calls;  ///< how often each child has been entered
};

struct Fp8Weights;
class Reads;

/// How the ops of a pass trade precision and time for speed and memory.
struct Economy {
  const Fp8Weights* fp8 = nullptr;  ///< see nn::Fp8
  bool recompute_hidden = false;    ///< a feed-forward layer repeats its first product in backward
  int64_t expert_rows = 0;          ///< the room that nn::Experts has for pairs of a token and an expert; 0 for all
};

/// All that a forward or backward pass knows besides its tensors.
struct Pass {
  bool training = true;
  bool recomputing = false;
  bool will_recompute = false;  ///< this is the first run of a region, which is not recorded
  bool records = true;          ///< whether ops go on the tape
  Reads* reads = nullptr;       ///< in either run of a recomputed region
  Economy economy;
  Microbatch microbatch;
  Tensor step;            ///< a counter on the device that varies random draws from one replay to the next
  Tensor auxiliary_loss;  ///< the sum of those added so far, each times its microbatch's share
  std::shared_ptr<Tape> tape;
  std::vector<Frame> frames{1};  ///< the module stack, above one frame for code outside any module
  std::function<void(const GradientSlot&)> on_leaf_gradient;  ///< sees each contribution to a parameter or variable
  /// While it is there, a backward may leave its parameters' gradients in it, for a time when the device would wait.
  std::optional<std::vector<std::function<void()>>> postponed;

  Phase phase() const;
  /// Whether results get gradients, now or by a recomputation.
  bool differentiates() const { return records || will_recompute; }
};

/// That of the innermost PassScope, or else the thread's own.
Pass& current_pass();

class PassScope {
 public:
  explicit PassScope(Pass& pass);

 private:
  Override<Pass*> current_;
};

/// Nothing goes on the tape while this lives.
class NoGrad {
  Override<bool> records_{current_pass().records, false};
  Override<bool> will_recompute_{current_pass().will_recompute, false};
};

/// No tape and no dropout while this lives.
class Evaluation {
  NoGrad no_grad_;
  Override<bool> training_{current_pass().training, false};
};

/// For a hand-written loop that accumulates: says that the forward and backward inside it are microbatch `index` of
/// `count`, so that gradients are reduced across ranks no more often than they must be.
class MicrobatchScope {
 public:
  MicrobatchScope(int64_t index, int64_t count);

 private:
  Override<Microbatch> microbatch_;
};

}  // namespace quern

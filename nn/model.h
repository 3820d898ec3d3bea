#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include <quern/nn/module.h>

namespace quern::nn {

class KvCache;

/// The links of a Chain that one call runs: all of them, unless the model is pipelined.
struct Stage {
  int64_t first = 0;
  int64_t last = std::numeric_limits<int64_t>::max();  ///< exclusive
  Tensor input;                                        ///< what link `first - 1` gave
};

/// The first dimension of each tensor runs over samples. With i32 targets, each that is not negative is scored;
/// with floating-point ones, each sample counts once.
struct Batch {
  Tensor inputs;
  Tensor targets;
  /// Optional, for samples that pack several documents: i32 [samples, seq], each token's position within its document.
  /// So 0 starts one, and no token attends to another document. Padding at the end of a sample has -1 throughout.
  Tensor positions;
  Stage stage;
  KvCache* cache = nullptr;  ///< for generation: the tokens that came before these

  auto tensors() { return std::tie(inputs, targets, positions, stage.input); }
  /// Its tensors of samples, absent ones too.
  std::array<Tensor, 3> samples() const { return {inputs, targets, positions}; }
  /// A batch of `change(x)` for each tensor of samples that this one has.
  Batch map(const auto& change) const {
    const auto changed = [&](const Tensor& x) { return x ? change(x) : Tensor(); };
    return {changed(inputs), changed(targets), changed(positions)};
  }
};

/// What `dist::Step` trains: it gives the sum, not the mean, of a batch's losses.
using Model = ModuleOf<Tensor(const Batch&)>;

/// A model that is a sequence of links, each passing one tensor to the next. It can be cut into pipeline stages.
class Chain : public Model {
 public:
  struct Link {
    /// The first link gets an absent tensor, and the last gives the loss.
    std::function<Tensor(const Tensor& x, const Batch& batch)> run;
    std::vector<ModuleBase*> modules;  ///< the children that it calls
    double cost = 1;                   ///< of its time, relative to the other links
  };

  const std::vector<Link>& links() const { return links_; }
  /// Of the tensors that pass between links, which have the dtype of the maths. Only a pipeline asks.
  virtual Shape link_shape(const Batch& batch) const = 0;

 protected:
  void add_link(Link link) {
    require(link.run && std::ranges::count(link.modules, nullptr) == 0, "link {} has no function, or a null module",
            links_.size());
    links_.push_back(std::move(link));
  }

 private:
  Tensor forward(const Batch& batch) final {
    Tensor x = batch.stage.input;
    std::vector<Frame>& frames = current_pass().frames;
    const uint64_t key = frames.back().key;
    for (int64_t i = batch.stage.first; i < std::min(batch.stage.last, std::ssize(links_)); ++i) {
      frames.back() = {frames.back().path, derive_key(key, i)};  // so that a link draws the same on any stage
      x = links_[i].run(x, batch);
    }
    return x;
  }

  std::vector<Link> links_;
};

}  // namespace quern::nn

#pragma once

#include <vector>

#include <quern/dist/mesh.h>
#include <quern/nn/moe/experts.h>

namespace quern::dist {

/// The experts of a bank that this rank has.
struct ExpertShare {
  int64_t first;
  int64_t count;
};
ExpertShare own_share(const nn::Experts& experts, const Mesh& mesh);

/// Spreads a model's nn::Experts over ranks, through their hooks: pre-forward sends each token once to each rank that
/// has any of its experts, and post-forward brings the results back. All ranks pass the same number of tokens.
///
/// In a Step the buffers are bounded, so that the host never waits. A step that overflows one is cancelled and run
/// again with more room; no token is ever dropped. Elsewhere the buffers are sized by asking the device.
class ExpertParallel {
 public:
  ExpertParallel(nn::ModuleBase& model, const Mesh& mesh);

  /// Bounds the buffers while the result lives, and notes how full they get. `overlap` is the Step's option.
  [[nodiscard]] std::unique_ptr<Override<Tensor>> bound(bool overlap);
  /// Meanwhile, after the last pass: the worst excess of each buffer on any rank, as a fraction of its size.
  /// One above 0 is an overflow.
  Tensor excess() const;
  /// Resizes the buffers for what `excess` gave. Returns whether there was an overflow.
  bool adapt(const std::vector<float>& excess);
  /// Changes whenever a buffer's size does.
  int64_t generation() const { return generation_; }

 private:
  /// The size of a buffer, relative to what even routing would need.
  struct Room {
    static constexpr double margin = 1.125;
    double size = margin;
    double recent_need = 0;
  };
  struct Layer {
    nn::Experts& experts;
    int64_t on_rank;
    int64_t index;
    bool trainable;  ///< on any rank
  };

  void dispatch(const Layer& layer, nn::Call& call);
  void combine(const Layer& layer, nn::Call& call);
  int64_t capacity(int64_t buffer, double even_need, int64_t most) const;
  void note_need(int64_t buffer, const Tensor& need, int64_t capacity) const;

  Communicator& group_;
  Communicator& everyone_;
  /// Two for each layer: tokens sent to one rank, and pairs of a token and an expert received.
  std::vector<Room> rooms_;
  Tensor excess_;  ///< present while the buffers are bounded
  bool overlap_ = false;
  int64_t steps_ = 0;
  int64_t generation_ = 0;
};

}  // namespace quern::dist

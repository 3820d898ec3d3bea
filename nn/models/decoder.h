#pragma once

#include <quern/nn/model.h>
#include <quern/nn/models/decoder_config.h>

namespace quern::nn {

/// The decoder-only language model of every family. It takes token ids [batch, seq], and gives the summed
/// cross-entropy of the targets, or the logits if the batch has none.
class Decoder final : public Chain {
 public:
  explicit Decoder(DecoderConfig config);

  const DecoderConfig& config() const { return config_; }
  Shape link_shape(const Batch& batch) const override { return batch.inputs.shape().inserted(-1, config_.width); }
  /// Of forward and backward together, counting causal attention as half of the square, and only the experts that a
  /// token chooses.
  double flops_per_token(int64_t seq_len) const;

 private:
  DecoderConfig config_;
};

}  // namespace quern::nn

#pragma once

#include <quern/core/cuda/attention/documents.h>
#include <quern/core/cuda/pack.cuh>

namespace quern::cuda {

/// Tokens are counted across the batch.
struct Documents {
  const int32_t* starts;
  int seq;
  int tokens;

  explicit Documents(const In& x)
      : starts(x.data<int32_t>()), seq(static_cast<int>(x.shape[1])), tokens(static_cast<int>(x.numel())) {}

  QUERN_DEVICE int first_of(int token) const { return token - token % seq + starts[token]; }
  /// Whether the document that begins at `first` has more than `length` tokens.
  QUERN_DEVICE bool is_longer(int first, int length) const {
    return starts[first] + length < seq && starts[first + length] == starts[first];
  }
  QUERN_DEVICE bool in_short(int token) const { return !is_longer(first_of(token), Segments::short_length); }
};

}  // namespace quern::cuda

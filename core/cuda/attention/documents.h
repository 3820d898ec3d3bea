// The two forms in which cuDNN is told of packed documents. Both are made in scratch memory, on the device, so that a
// graph replay sees the current documents. `starts` is what `find_documents` gives.
#pragma once

#include <algorithm>
#include <array>

#include <quern/core/kernels/attention.h>

namespace quern::cuda {

/// bf16 [batch, seq, seq], to add to causal scores. It hides the keys of earlier documents.
void* make_document_bias(const In& starts);

/// A batch as one row of tokens, cut into cuDNN's ragged sequences. Their number is fixed, and the last ones are empty.
/// Each document is a segment, unless there are too many. Then each run of short documents is one segment, which
/// always fits, and `redo_short_documents` replaces what cuDNN found for those.
struct Segments {
  static constexpr int short_length = 128;  ///< at most
  static constexpr int operands = 5;

  /// A sample needs one for each long document, and one for each gap beside those.
  static constexpr int64_t capacity(int64_t batch, int64_t seq) {
    return batch * std::min(seq, std::max<int64_t>(2 * (seq / short_length) + 1, 16));
  }

  int32_t* lengths;                        ///< [capacity]
  std::array<int64_t*, operands> offsets;  ///< [capacity + 1] each, in elements
  int32_t* merged;                         ///< not 0 if there were too many documents
};

/// `token_strides` are those of q, k, v, y and the stats.
Segments make_segments(const In& starts, const std::array<int64_t, Segments::operands>& token_strides);

/// What forward and backward both read.
struct AttentionInputs {
  AttentionSpec spec;
  In step, starts, q, k, v;
};

/// These do nothing unless the segments were merged.
void redo_short_documents(const Segments& segments, const AttentionInputs& inputs, const Out& y);
void redo_short_documents(const Segments& segments, const AttentionInputs& inputs, const In& y, const In& dy,
                          const Out& dq, const Out& dk, const Out& dv);

}  // namespace quern::cuda

#pragma once

#include <quern/core/kernels/routing.h>

namespace quern {

/// The i32 results of the kernel `sort_into_groups`, and the moves to its rows and back, off the tape.
struct Grouping {
  Tensor counts;
  Tensor starts;
  Tensor places;
  Tensor sources;

  /// Of ids[T, k]. `op` is for the error message.
  static Grouping sort(const char* op, const Tensor& ids, int64_t groups, const GroupSizes& sizes);

  /// The rows with no source are zero.
  Tensor spread(const Tensor& x) const;
  void collect(const Tensor& rows, const Tensor& out, const Tensor& addend = {}) const;
  /// The same for a value that each id has, not each token: between [T, k] and [rows].
  Tensor spread_pairs(const Tensor& values) const;
  Tensor collect_pairs(const Tensor& rows) const;
};

/// Checks that `chosen` is i32 [T, k], and not empty.
void require_choices(const char* op, const Tensor& chosen);

}  // namespace quern

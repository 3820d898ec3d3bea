#pragma once

#include <quern/core/tensor.h>

namespace quern {

/// The i32 results of the kernel `sort_into_groups`, and the moves to its rows and back, off the tape.
struct Grouping {
  Tensor counts;
  Tensor starts;
  Tensor places;
  Tensor sources;

  /// Of ids[T, k] into `rows` rows. `op` is for the error message.
  static Grouping sort(const char* op, const Tensor& ids, int64_t groups, int64_t rows, int64_t capacity = 0);

  /// Leaves the rows with no source unwritten.
  Tensor spread(const Tensor& x) const;
  void collect(const Tensor& rows, const Tensor& out, const Tensor& addend = {}) const;
};

/// Checks that `chosen` is i32 [T, k], and not empty.
void require_choices(const char* op, const Tensor& chosen);

}  // namespace quern

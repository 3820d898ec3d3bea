#pragma once

#include <quern/autograd/function.h>
#include <quern/autograd/products/precision.h>

namespace quern {

/// Weights that multiply as one matrix [out, in], or as a stack of them with one for each group of rows. They are
/// saved by handle, and used in place if they follow each other in memory.
class Projection {
 public:
  /// The weights are listed group by group; `groups` is 0 without groups. If `stored_transposed`, each is [in, out].
  Projection(const Tensors& weights, int64_t groups, bool stored_transposed, Precision precision);

  const Precision& precision() const { return precision_; }
  int64_t count() const { return std::ssize(weights_); }
  int64_t out() const { return out_; }

  /// What the input is multiplied by, and what the output's gradient is. They pin memory, so keep neither.
  Factor forward_factor() const { return factor({.rows = true}); }
  Factor backward_factor() const { return transposed(factor({.columns = true})); }

  /// `dy` and `x` have their columns. The slots are the weights'.
  void write_gradients(Slots slots, const Factor& dy, const Factor& x, const Tensor& starts = {}) const;

 private:
  Factor factor(Ways ways) const;
  Tensor joined() const;
  void write_group_gradients(Slots slots, const Factor& dy_t, const Factor& x_t, const Tensor& starts) const;

  std::vector<Saved> weights_;
  int64_t groups_;
  bool stored_transposed_;
  Precision precision_;
  int64_t out_ = 0;
};

/// Checks that x[..., in] fits the weights and their biases, of which there may be none. Gives each one's width.
std::vector<int64_t> check_projection(const char* op, const Tensor& x, const Tensors& weights, const Tensors& biases,
                                      bool stored_transposed);

bool any_wanted(Slots slots);
/// Of biases that lie side by side; absent if there are none.
Tensor joined_bias(const Tensors& biases, DType dtype);
/// Gives each of those biases, of these widths, the sum of its columns of dy.
void write_bias_gradients(Slots slots, const std::vector<int64_t>& widths, const Tensor& dy);

}  // namespace quern

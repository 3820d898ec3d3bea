#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include <quern/core/tensor.h>

namespace quern {

/// Where one tensor's gradient collects.
class GradientSlot {
 public:
  /// Sets `out` to a contribution plus `addend`. Both are contiguous; the addend may be absent, or be `out` itself.
  using Writer = std::function<void(const Tensor& out, const Tensor& addend)>;

  /// For an op's result. The slot keeps what it is given, and never writes to it.
  static std::shared_ptr<GradientSlot> of_result(const Tensor& result);
  /// For a leaf. Contributions are summed in `buffer`, and counted in any `tally`, which a model's leaves share.
  static std::shared_ptr<GradientSlot> of_leaf(const Tensor& buffer, std::string name = "a leaf",
                                               std::shared_ptr<int64_t> tally = nullptr);
  /// A leaf with a buffer of its own.
  static std::shared_ptr<GradientSlot> of_variable(const Tensor& x);

  void add(const Tensor& gradient);
  /// Lets a kernel add its contribution as it makes it. `out` has the slot's dtype.
  void write(const Writer& writer);
  /// For a kernel that can write only `dtype`.
  void write(DType dtype, const Writer& writer);
  /// For a kernel that adds to some elements of an f32 buffer.
  void scatter(const std::function<void(const Tensor& total)>& adder);
  /// One write for several leaves, stacked along dimension 0. False unless their buffers follow each other in memory.
  static bool write_together(std::span<GradientSlot* const> slots, const Writer& writer);
  /// The same for the view that `join` makes of their buffers. False if that is absent.
  static bool write_together(std::span<GradientSlot* const> slots, const Writer& writer,
                             const std::function<Tensor(std::span<const Tensor>)>& join);

  bool is_leaf() const { return leaf_; }
  const std::string& name() const { return name_; }
  const std::shared_ptr<int64_t>& tally() const { return tally_; }
  /// False before the first contribution. That one overwrites, so a buffer never needs zeroing.
  bool is_written() const { return written_; }
  void set_written(bool written) { written_ = written; }
  /// Counts every one since the slot was made.
  int64_t contributions() const { return contributions_; }
  /// Absent unless written.
  Tensor value() const { return written_ ? value_ : Tensor(); }
  /// Also empties the slot.
  Tensor take();

 private:
  void note_contribution();

  Tensor value_;
  Shape shape_;
  DType dtype_ = DType::f32;
  Device device_ = Device::cpu;
  bool leaf_ = false;
  bool written_ = false;
  int64_t contributions_ = 0;
  std::string name_;
  std::shared_ptr<int64_t> tally_;
};

/// `x`'s elements as a leaf, whose gradient `backward` collects.
Tensor variable(const Tensor& x);
/// The sum of the gradients that have reached a variable; zeros if none has. It is a constant: there are no second
/// derivatives.
Tensor gradient(const Tensor& variable);
void clear_gradient(const Tensor& variable);

inline bool wants_gradient(const Tensor& x) { return x.origin().slot != nullptr; }
inline Tensor detach(const Tensor& x) { return x.with_origin({}); }

}  // namespace quern

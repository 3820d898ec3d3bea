#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <quern/autograd/function.h>
#include <quern/autograd/pass.h>

namespace quern {

/// The record of one outermost module call, and so of one microbatch; an op outside any module gets a tape to itself.
/// Results own their tape, and a tape those that it read from, so a forward pass that is dropped frees itself.
class Tape : public std::enable_shared_from_this<Tape> {
 public:
  /// A stretch of the tape. Backward enters and leaves every range, whether or not any gradient passes through it.
  class Range {
   public:
    virtual ~Range() = default;
    virtual void enter() = 0;
    /// Follows every `enter`, even one that threw.
    virtual void leave(bool failed) = 0;
  };

  Tape();
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// That of the module call in progress, or else a new one.
  static std::shared_ptr<Tape> current();
  /// For a tensor that may be expected to have a gradient, and has none. A backward that reaches it fails, saying
  /// `why`.
  static std::shared_ptr<Tape> refusing(std::string why);

  /// An op with no outputs always runs; any other only if a gradient has reached one of them.
  Tensors add_op(const char* name, const Tensors& inputs, const Tensors& outputs, MultiBackward backward);
  void open(std::shared_ptr<Range> range);
  void close(std::shared_ptr<Range> range);

  /// Walks this tape in reverse, and empties it.
  void run_backward();
  /// Makes a backward that passes this tape go on to `other`. An op does so for each input that it gives a gradient.
  void depend_on(const std::shared_ptr<Tape>& other);
  std::vector<std::shared_ptr<Tape>> take_dependencies() { return std::exchange(dependencies_, {}); }
  /// Rises with each new tape.
  int64_t serial() const { return serial_; }

 private:
  using SharedSlots = std::vector<std::shared_ptr<GradientSlot>>;
  struct Op {
    const char* name;
    std::string module;
    SharedSlots inputs;
    SharedSlots outputs;
    MultiBackward backward;
    std::vector<Tape*> sources;  ///< of the inputs, where that is another tape
  };
  struct Boundary {
    std::shared_ptr<Range> range;
    bool opens;
  };

  void run(const Op& op);
  void require_walkable() const;

  std::vector<std::variant<Op, Boundary>> entries_;
  std::vector<std::shared_ptr<Tape>> sources_;  ///< of all ops
  std::vector<std::shared_ptr<Tape>> dependencies_;
  Microbatch microbatch_;
  int64_t serial_;
  std::string refusal_;  ///< why backward cannot run
  bool spent_ = false;
};

/// Adds the gradient of `loss`, one value, to every variable and parameter that it was computed from.
void backward(const Tensor& loss);
/// The same, starting from the given gradient of each output.
void backward(const Tensors& outputs, const Tensors& gradients);

/// `x`, which from here on wants a gradient, even if it has nothing to pass that to.
Tensor with_backward(const Tensor& x);

/// Adds to the step's loss from inside a module, without passing it up. `loss` is one value, a mean over this
/// microbatch's samples; it is weighted by the microbatch's share of the step.
void add_auxiliary_loss(const Tensor& loss);

}  // namespace quern

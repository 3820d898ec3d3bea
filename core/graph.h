#pragma once

#include <functional>
#include <memory>
#include <string>

#include <quern/core/tensor.h>

namespace quern {

/// Launches recorded once, on any number of streams, and replayed as one. A replay reads and writes the very memory
/// that the capture did, which the graph keeps from all other use: feed it by copying into the same tensors.
class Graph {
 public:
  /// Runs `body`'s host code, but only records its launches. Whatever would make the host wait is refused.
  /// Launches on another device run at once, and are no part of the graph.
  Graph(Device device, const std::function<void()>& body);
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  void replay() const;
  int64_t pieces() const;
  /// Whether a tensor from before the capture, which replays use, has been dropped. They would go on with its
  /// last values, so host code between the pieces must not do that.
  bool has_lost_tensor() const;

  static bool capturing();
  /// Whether this is host code between two pieces of a replay.
  static bool replaying();
  /// Splits the capture here, joining all streams. On every replay, `on_host` runs between the two pieces.
  /// Errors call it by `name`.
  static void cut(std::function<void()> on_host, std::string name = "host code");
  /// How many the capture has had so far.
  static int64_t cuts();
  /// Has every replay run `on_host` first, unless the capture was given such a function before.
  static void before_replay(std::function<void()> on_host);
  /// A view of `x` for a cut's host code. It is valid at this point of a replay, but does not keep `x` alive.
  static Tensor peek(const Tensor& x);
  /// Runs `use` on fresh views of `peeked` tensors. Any that it keeps becomes a copy, and so stays valid.
  static void lend(const Tensors& peeked, const std::function<void(Tensors)>& use);

  /// Changes whenever a capture starts or ends, and on each replay. What the host believes about device memory
  /// ("this copy is up to date") holds only within one epoch.
  static int64_t epoch();

 private:
  friend class Launch;
  struct State;

  static void note_use(const std::shared_ptr<Storage>& storage, bool writes);

  std::unique_ptr<State> state_;
};

}  // namespace quern

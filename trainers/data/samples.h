#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace quern::trainers {

/// The target of a position that is not scored.
inline constexpr int32_t unscored = -100;
/// The position of every token of padding.
inline constexpr int32_t padding = -1;

/// Row-major [samples, seq_len].
struct HostBatch {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;
  std::vector<int32_t> positions;  ///< of each token within its document; empty without a document mask
};

/// One sample of a HostBatch.
struct Row {
  std::span<int32_t> inputs;
  std::span<int32_t> targets;
  std::span<int32_t> positions;
};

/// A fixed number of samples. Any number of threads may read at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;
  virtual int64_t tokens() const = 0;
  /// Whether attention is kept within each document.
  virtual bool is_masked() const = 0;
  /// Writes over a row that holds padding. With shuffling, `epoch_key` differs in each epoch; without, it is empty.
  virtual void read(int64_t index, std::optional<uint64_t> epoch_key, const Row& row) const = 0;
};

/// The samples of one source or of a mixture, numbered. A sample depends on the seed and on its number alone.
class Samples {
 public:
  enum class Order : uint8_t {
    once,      ///< in order, and then padding that is not scored
    repeated,  ///< in order, epoch after epoch
    shuffled,  ///< each source's epochs move its cuts and permute its samples
  };
  struct Share {
    std::shared_ptr<const Source> source;
    double weight = 1;
  };

  /// Any run of samples is shared among the sources by weight, to within a few samples.
  Samples(const std::vector<Share>& shares, int64_t seq_len, Order order, uint64_t seed);

  int64_t tokens() const;
  /// Samples in one epoch: as many as the sources have together. With `once`, as many as keep to the weights and
  /// repeat none.
  int64_t size() const { return size_; }

  /// Resizes `batch` and fills it with `count` samples from `first` on. Step n (from 1) starts at (n - 1) times the
  /// global batch size. Several threads may read at once. A token past the vocabulary is an InputError.
  void read(int64_t first, int64_t count, HostBatch& batch) const;

 private:
  struct Part {
    std::shared_ptr<const Source> source;
    int64_t weight;
  };

  void read(int64_t sample, const Row& row) const;

  std::vector<Part> parts_;
  int64_t total_weight_ = 0;
  int64_t size_ = 0;
  int64_t seq_len_;
  Order order_;
  uint64_t seed_;
};

}  // namespace quern::trainers

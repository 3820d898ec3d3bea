#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <quern/trainers/config/config.h>

namespace quern::trainers {

class TokenStream;

/// The target of a position that is not scored.
inline constexpr int32_t unscored = -100;

/// Row-major [samples, seq_len].
struct HostBatch {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;
};

/// Part of a token stream, cut into windows. A sample depends on the seed and on its number alone.
class Samples {
 public:
  enum class Order : uint8_t {
    once,      ///< in order, and then padding that is not scored
    repeated,  ///< in order, epoch after epoch
    shuffled,  ///< each epoch moves the cuts and permutes the windows
  };
  struct Options {
    int64_t begin = 0;  ///< the tokens [begin, end) of the stream
    int64_t end = 0;
    int64_t seq_len = 0;
    Order order = Order::once;
    uint64_t seed = 0;
  };

  Samples(std::shared_ptr<const TokenStream> stream, const Options& options);

  int64_t tokens() const { return options_.end - options_.begin; }
  /// Samples in one epoch.
  int64_t size() const { return (tokens() - 1) / options_.seq_len; }

  /// Resizes `batch` and fills it with `count` samples from `first` on. Step n (from 1) starts at (n - 1) times the
  /// global batch size. Several threads may read at once. A token past the vocabulary is an InputError.
  void read(int64_t first, int64_t count, HostBatch& batch) const;

 private:
  int64_t start_of(int64_t sample) const;

  std::shared_ptr<const TokenStream> stream_;
  Options options_;
};

struct Dataset {
  Samples train;
  std::optional<Samples> validation;
  int64_t steps = 0;               ///< of the whole run; epochs and tokens are rounded up to a whole step
  int64_t validation_batches = 0;  ///< global batches in one evaluation; the last may end in padding
};

/// Opens and checks every file. Throws InputError.
Dataset open_dataset(const Config& config);

}  // namespace quern::trainers

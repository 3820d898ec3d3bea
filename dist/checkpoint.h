// Sharded checkpoints. A folder holds them as step-N/, each with a safetensors file per rank and an index. Tensors go
// by their global names, so any layout reads what any other wrote.
#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include <quern/dist/world.h>
#include <quern/nn/borrowed.h>
#include <quern/nn/module.h>
#include <quern/nn/optimizer.h>

namespace quern::dist {

class Channel;

namespace checkpoint {
struct Index;
class Snapshot;
}  // namespace checkpoint

/// Texts by name.
using Texts = std::map<std::string, std::string>;

/// A checkpoint's files are not what was written. The message names the file.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

struct LoadOptions {
  nn::Optimizer* optimizer = nullptr;  ///< null for the weights alone
  bool fresh_moments = false;          ///< a moment that the checkpoint lacks starts at zero, and is no error
};

/// One published save.
class Checkpoint {
 public:
  /// Reads the index of a step-N folder.
  explicit Checkpoint(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  int64_t step() const;
  std::optional<double> score() const;
  const Texts& notes() const;
  /// Reads and checks the files that were saved beside the tensors.
  Texts files() const;

  /// All ranks call it. Each reads only what it holds, and nothing is set until all have checked their parts.
  void load(nn::ModuleBase& model, const World& world, const LoadOptions& options = {}) const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<const checkpoint::Index> index_;
};

/// The step-N folders of `root`, by step. There are none if it does not exist.
std::map<int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& root);

struct Search {
  std::optional<Checkpoint> found;                       ///< empty only if there is no checkpoint at all
  std::map<std::filesystem::path, std::string> damaged;  ///< the newer ones, each with its fault
};

/// Calls `use` on the checkpoints of `root`, newest first, until one turns out not to be damaged. All ranks call it,
/// and `use` must find damage on all or none, as `load` does. It is an InputError if every checkpoint is damaged.
Search use_newest_checkpoint(const std::filesystem::path& root, const World& world,
                             const std::function<void(const Checkpoint&)>& use);

struct CheckpointerOptions {
  int64_t keep_last = 3;
  bool keep_best = true;  ///< also keeps the one with the lowest score
  Texts files;            ///< go into every checkpoint, such as a config.json
};

/// Saves a model and its optimizer to `root`, which no other job may write. All ranks make every call but `prepare`,
/// `is_busy` and `has_failed`. It keeps a host copy of the shards that this rank writes.
class Checkpointer {
 public:
  /// The model and the optimizer must outlive this.
  Checkpointer(std::filesystem::path root, nn::ModuleBase& model, nn::Optimizer& optimizer, const World& world,
               CheckpointerOptions options = {});
  /// Waits for the save in progress, and prints its error if `wait` has not thrown it.
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  /// Loads the newest checkpoint that is not damaged, if there is any. Newer ones are renamed to step-N.damaged.
  Search resume(bool fresh_moments = false);

  /// Starts taking the host memory for saves, so that the first need not wait for that.
  void prepare();
  /// Saves the step that the optimizer has reached. It waits for the save before and queues a copy to the host, which
  /// only the next update waits for; the files are written in the background. Saving a step again, or the one that
  /// was resumed, only renews its score and notes, and is refused after an `assign`. Rank 0's are the ones that count.
  void save(std::optional<double> score = {}, Texts notes = {});
  /// Returns once the latest save is on disk, or throws what kept it from there.
  void wait();

  bool is_busy() const;
  /// Whether `wait` would throw at once.
  bool has_failed() const;

 private:
  void in_background(std::function<void()> work);

  std::filesystem::path root_;
  nn::Borrowed<nn::ModuleBase> model_;
  nn::Borrowed<nn::Optimizer> optimizer_;
  World world_;
  Channel& channel_;
  std::shared_ptr<const CheckpointerOptions> options_;
  std::shared_ptr<checkpoint::Snapshot> snapshot_;
  std::optional<int64_t> saved_step_;
  int64_t saved_assignments_ = 0;  ///< see nn::Store
  bool prepared_ = false;
  std::thread thread_;
  std::shared_future<void> outcome_;
};

}  // namespace quern::dist

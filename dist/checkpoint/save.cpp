#include <quern/core/io/atomic_file.h>
#include <quern/dist/checkpoint/folder.h>
#include <quern/dist/checkpoint/snapshot.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;

/// The part of a save that runs in the background, on every rank. It owns all that it uses.
struct Save {
  fs::path root;
  World world;
  Channel& channel;
  std::shared_ptr<const CheckpointerOptions> options;
  Index index;

  int64_t step() const { return index.optimizer.steps; }

  void write(const Snapshot& snapshot) {
    const fs::path draft = draft_of(root, step());
    try {
      std::string own;
      attempt(/*does_it=*/true, [&] {
        fs::create_directories(draft);
        own = encode(snapshot.write(draft / fmt::format("rank-{}.safetensors", world.rank())));
      });
      const std::vector<std::string> all = channel.share(own);
      attempt(world.rank() == 0, [&] {
        index.tensors = merge(all);
        for (const auto& [name, text] : options->files) {
          write_file(draft / name, text);
          index.files[name] = checksum(text);
        }
        write_index(draft, index);
        publish(root, step());
        prune(root, *options);
      });
    } catch (const Error&) {
      if (world.rank() == 0) remove_drafts(root);
      throw;
    }
  }

  void renew() const {
    attempt(world.rank() == 0, [&] {
      Index saved = read_index(folder_of(root, step()));
      saved.score = index.score;
      saved.notes = index.notes;
      write_index(folder_of(root, step()), saved);
      prune(root, *options);
    });
  }

  void attempt(bool does_it, const std::function<void()>& work) const {
    together(channel, [&] {
      try {
        if (does_it) work();
      } catch (const std::exception& error) {
        fail("step {} could not be saved: {}. Earlier checkpoints are untouched", step(), error.what());
      }
    });
  }
};

Channel& open_channel(const World& world, const fs::path& root) {
  world.agree({"makes a Checkpointer", {"saves to " + root.string()}});
  return world.transport().channel("for " + root.string());
}

/// The latest background work of any Checkpointer in `root`. Two at once would share a channel and their drafts.
std::shared_future<void>& latest_work_in(const fs::path& root) {
  static std::map<fs::path, std::shared_future<void>> latest;
  return latest[fs::absolute(root / "").lexically_normal()];
}

void wait_for_work_in(const fs::path& root) {
  if (const auto& work = latest_work_in(root); work.valid()) work.wait();
}

}  // namespace

Checkpointer::Checkpointer(fs::path root, nn::ModuleBase& model, nn::Optimizer& optimizer, const World& world,
                           CheckpointerOptions options)
    : root_(std::move(root)),
      model_(model, "the model of a Checkpointer"),
      optimizer_(optimizer, "the optimizer of a Checkpointer"),
      world_(world),
      channel_(open_channel(world, root_)),
      options_(std::make_shared<CheckpointerOptions>(std::move(options))),
      snapshot_(std::make_shared<Snapshot>(holdings_of(model, &optimizer, world), world.device())) {
  require(
      world.size() == 1 || !optimizer.parameters().front().store().is_whole(),
      "Checkpointer: each rank has a model of its own; pass it to dist::fully_shard, or save it with dist::alone()");
  require(options_->keep_last > 0, "Checkpointer: keep_last cannot be {}", options_->keep_last);
  for (const auto& [name, text] : options_->files) {
    require(is_file_name(name) && name != index_name && !name.starts_with("rank-"),
            "Checkpointer: a file cannot be named \"{}\"", name);
  }
  wait_for_work_in(root_);
  together(world, [&] {
    if (world.rank() == 0) remove_drafts(root_);
  });
}

void Checkpointer::prepare() {
  if (!std::exchange(prepared_, true)) in_background([snapshot = snapshot_] { snapshot->prepare(); });
}

Checkpointer::~Checkpointer() {
  // The save may be waiting for ranks that are waiting for this one, which has to report its failure first.
  if (std::uncaught_exceptions() > 0 && world_.size() > 1) {
    if (thread_.joinable()) thread_.detach();
    return;
  }
  try {
    wait();
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
  }
}

Search Checkpointer::resume(bool fresh_moments) {
  nn::ModuleBase& model = *model_;
  nn::Optimizer& optimizer = *optimizer_;
  if (saved_step_) wait();
  const Search search = use_newest_checkpoint(root_, world_, [&](const Checkpoint& checkpoint) {
    checkpoint.load(model, world_, {&optimizer, fresh_moments});
  });
  together(world_, [&] {
    if (world_.rank() > 0) return;
    for (const auto& [folder, fault] : search.damaged) set_aside(folder);
  });
  if (search.found) saved_step_ = search.found->step();
  saved_assignments_ = model.store()->assignments;
  return search;
}

void Checkpointer::save(std::optional<double> score, Texts notes) {
  const int64_t assignments = model_->store()->assignments;
  world_.agree({"saves a checkpoint to " + root_.string()});
  prepare();
  wait();
  wait_for_work_in(root_);
  Save save{root_, world_, channel_, options_, {optimizer_->counters(), score, std::move(notes)}};
  if (save.step() == saved_step_) {
    require(assignments == saved_assignments_,
            "step {} is in {} already, without the weights that were assigned since; save them to another folder",
            save.step(), root_.string());
    in_background([save] { save.renew(); });
    return;
  }
  if (!saved_step_ || save.step() < *saved_step_) {
    together(world_, [&] {
      if (world_.rank() > 0) return;
      const auto held = list_checkpoints(root_);
      if (held.empty()) return;
      require(held.rbegin()->first < save.step(),
              "step {} cannot be saved to {}, which holds step {} already; resume from that, or choose another folder",
              save.step(), root_.string(), held.rbegin()->first);
    });
  }
  saved_step_ = save.step();
  saved_assignments_ = assignments;
  in_background([save, snapshot = snapshot_, copied = snapshot_->take()]() mutable {
    copied.wait();
    save.write(*snapshot);
  });
}

void Checkpointer::wait() {
  if (!thread_.joinable()) return;
  thread_.join();
  try {
    std::exchange(outcome_, {}).get();
  } catch (...) {
    saved_step_.reset();
    throw;
  }
}

bool Checkpointer::is_busy() const {
  return outcome_.valid() && outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

bool Checkpointer::has_failed() const {
  try {
    if (outcome_.valid() && !is_busy()) outcome_.get();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void Checkpointer::in_background(std::function<void()> work) {
  std::promise<void> promise;
  wait_for_work_in(root_);
  latest_work_in(root_) = outcome_ = promise.get_future();
  thread_ = std::thread([work = std::move(work), promise = std::move(promise)]() mutable {
    try {
      work();
      promise.set_value();
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  });
}

}  // namespace quern::dist

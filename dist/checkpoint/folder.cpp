#include <cerrno>
#include <charconv>

#include <fcntl.h>
#include <unistd.h>

#include <quern/dist/checkpoint/folder.h>

namespace quern::dist {
namespace {

namespace fs = std::filesystem;

/// The entries of `root` that are named as `name_of` names some step.
std::map<int64_t, fs::path> list(const fs::path& root, fs::path (*name_of)(const fs::path&, int64_t)) {
  std::map<int64_t, fs::path> found;
  if (!fs::is_directory(root)) return found;
  for (const fs::path& path : fs::directory_iterator(root)) {
    const std::string name = path.filename();
    int64_t step = -1;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (step >= 0 && name_of(root, step) == path) found[step] = path;
  }
  return found;
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // Some network file systems answer EINVAL, having nothing to do.
  const bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
  const int cause = errno;
  if (descriptor >= 0) close(descriptor);
  require(synced, "cannot write {}: {}", folder.string(), std::generic_category().message(cause));
}

}  // namespace

std::map<int64_t, fs::path> list_checkpoints(const fs::path& root) { return list(root, checkpoint::folder_of); }

namespace checkpoint {

fs::path folder_of(const fs::path& root, int64_t step) { return root / fmt::format("step-{}", step); }

fs::path draft_of(const fs::path& root, int64_t step) { return root / fmt::format(".draft-{}", step); }

void publish(const fs::path& root, int64_t step) {
  sync_folder(draft_of(root, step));
  fs::rename(draft_of(root, step), folder_of(root, step));
  sync_folder(root);
}

void prune(const fs::path& root, const CheckpointerOptions& options) {
  std::vector<int64_t> steps;
  std::optional<std::pair<double, int64_t>> best;
  for (const auto& [step, folder] : list_checkpoints(root)) {
    try {
      const std::optional<double> score = Checkpoint(folder).score();
      if (score && options.keep_best && (!best || *score < best->first)) best = {*score, step};
      steps.push_back(step);
    } catch (const InputError&) {
      continue;
    }
  }
  for (int64_t i = 0; i < std::ssize(steps) - options.keep_last; ++i) {
    if (best && best->second == steps[i]) continue;
    fs::rename(folder_of(root, steps[i]), draft_of(root, steps[i]));
  }
  remove_drafts(root);
}

void remove_drafts(const fs::path& root) {
  // NFS keeps a file that someone is reading. That is no reason to end a run, and the next save tries again.
  std::error_code in_use;
  for (const auto& [step, draft] : list(root, draft_of)) fs::remove_all(draft, in_use);
}

void set_aside(const fs::path& damaged) {
  fs::path aside = damaged.string() + ".damaged";
  for (int n = 2; fs::exists(aside); ++n) aside = fmt::format("{}.damaged-{}", damaged.string(), n);
  fs::rename(damaged, aside);
}

}  // namespace checkpoint
}  // namespace quern::dist

#include <cerrno>
#include <ctime>
#include <system_error>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <quern/core/io/atomic_file.h>
#include <quern/core/io/mapped_file.h>
#include <quern/core/process.h>
#include <quern/core/scope_exit.h>
#include <quern/trainers/blaming.h>
#include <quern/trainers/data/cache.h>
#include <quern/trainers/data/encoder.h>
#include <quern/trainers/data/tokenize.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

/// Raise it whenever the same files and settings would give other tokens.
constexpr int cache_version = 1;
constexpr int64_t large_bytes = 32 << 20;

std::string hash(std::string_view bytes) {
  const XXH128_hash_t bits = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", bits.high64, bits.low64);
}

fs::path cache_folder(const Config& config) {
  if (config.run.cache_dir) return *config.run.cache_dir;
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "quern"}, std::pair{"HOME", ".cache/quern"}}) {
    if (const fs::path base = environment_variable(variable); base.is_absolute()) return base / below;
  }
  reject("there is no home folder to keep tokenized text in; set run.cache_dir");
}

/// Runs `work` while no other thread or process holds the entry's lock, which dies with its holder. Without `waits`,
/// gives up if one does.
void with_lock(const fs::path& entry, bool waits, const std::function<void()>& work) {
  std::error_code shows_below;
  fs::create_directories(entry.parent_path(), shows_below);
  const int descriptor = open((entry.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  int status = descriptor < 0 ? -1 : 0;
  const ScopeExit release([&] { close(descriptor); });
  do {
    if (descriptor >= 0) status = flock(descriptor, LOCK_EX | (waits ? 0 : LOCK_NB));
  } while (status != 0 && errno == EINTR);
  if (status == 0) {
    work();
  } else if (const int cause = errno; cause != EWOULDBLOCK) {
    reject("cannot keep tokenized text in {}: {}; set run.cache_dir to a folder that can be written",
           entry.parent_path().string(), std::generic_category().message(cause));
  }
}

/// A large file's hash is remembered for as long as its inode, size and times stay the same.
std::string content_hash(const DataFile& file, const fs::path& folder) {
  const auto read_all = [&] { return hash(MappedFile(file.path).text()); };
  // A file that has just changed may change again within the same tick of its file system's clock.
  constexpr int settled_seconds = 3;
  struct stat status{};
  if (file.bytes < large_bytes || stat(file.path.c_str(), &status) != 0 ||
      std::time(nullptr) - status.st_ctime < settled_seconds) {
    return read_all();
  }
  const fs::path memo =
      folder / (hash(fmt::format("{} {} {} {} {}.{}", fs::canonical(file.path).string(), status.st_ino, status.st_size,
                                 status.st_mtime, status.st_ctime, status.st_ctim.tv_nsec)) +
                ".hash");
  if (!fs::exists(memo)) {
    with_lock(memo, true, [&] {
      if (!fs::exists(memo)) write_file(memo, read_all());
    });
  }
  return std::string(MappedFile(memo).text());
}

class Entry {
 public:
  Entry(std::span<const DataFile> files, const Config& config) : files_(files), config_(config), prefix_(locate()) {}

  void make(bool waits) {
    if (open()) return;
    with_lock(prefix_, waits, [&] {
      if (open()) return;
      if (const int64_t bytes = total_bytes(files_); bytes >= large_bytes) {
        fmt::print(stderr, "tokenizing {} MB, up to the end of {}, into {}\n", bytes / 1'000'000,
                   files_.back().path.string(), prefix_.parent_path().string());
      }
      tokenize(files_, config_.data, config_.model.decoder.vocab_size, prefix_);
      if (locate() != prefix_) {
        fs::remove(prefix_.string() + ".idx");
        reject("{}{} changed while it was tokenized; start again once nothing writes to it", files_[0].path.string(),
               files_.size() > 1 ? ", or a file after it," : "");
      }
      tokens_ = TokenFile::megatron(prefix_.string() + ".bin");
    });
  }

  CachedGroup group() const { return {{files_.begin(), files_.end()}, tokens_.value()}; }

 private:
  fs::path locate() const {
    const fs::path folder = cache_folder(config_);
    std::string key = fmt::format("{} ", cache_version);
    for (const DataFile& file : files_) key += content_hash(file, folder);
    key += blaming(files_[0].path.native(),
                   [&] { return Encoder(files_[0].kind, config_.data, config_.model.decoder.vocab_size).settings(); });
    return folder / hash(key);
  }

  bool open() {
    try {
      if (!tokens_) tokens_ = TokenFile::megatron(prefix_.string() + ".bin");
      return true;
    } catch (const InputError&) {
      return false;  // absent, half deleted or cut short
    }
  }

  std::span<const DataFile> files_;
  const Config& config_;
  fs::path prefix_;
  std::optional<TokenFile> tokens_;
};

}  // namespace

std::vector<CachedGroup> open_cached(std::span<const DataFile> files, const Config& config) {
  std::vector<Entry> entries;
  while (!files.empty()) {
    size_t count = 0;
    for (int64_t bytes = 0; count < files.size() && files[count].kind == files[0].kind && bytes < large_bytes;) {
      bytes += files[count++].bytes;
    }
    entries.emplace_back(files.first(count), config);
    files = files.subspan(count);
  }
  // First those that nobody else is making.
  for (Entry& entry : entries) entry.make(false);
  std::vector<CachedGroup> groups;
  for (Entry& entry : entries) {
    entry.make(true);
    groups.push_back(entry.group());
  }
  return groups;
}

}  // namespace quern::trainers

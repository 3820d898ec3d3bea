#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <quern/core/error.h>
#include <quern/core/io/atomic_file.h>

namespace quern {
namespace {

/// False if another writer holds the draft, or has committed it since it was opened. Not every file system has locks.
bool claim(int descriptor, const std::filesystem::path& draft) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor, &opened) == 0 && stat(draft.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      draft_(path_.string() + ".partial"),
      descriptor_(open(draft_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0);
  if (!claim(descriptor_, draft_)) {
    close(descriptor_);
    fail("cannot write {}: another writer is at it; let only one rank write a file", path_.string());
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  unlink(draft_.c_str());
  close(descriptor_);
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void AtomicFile::commit() {
  check(ftruncate(descriptor_, lseek(descriptor_, 0, SEEK_CUR)) == 0);  // a killed writer may have left more
  check(fsync(descriptor_) == 0);
  check(std::rename(draft_.c_str(), path_.c_str()) == 0);
  close(std::exchange(descriptor_, -1));
}

void AtomicFile::check(bool succeeded) const {
  const int cause = errno;
  if (!succeeded) fail("cannot write {}: {}", path_.string(), std::generic_category().message(cause));
}

}  // namespace quern

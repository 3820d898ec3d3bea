#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include <quern/core/error.h>
#include <quern/core/io/atomic_file.h>

namespace quern {

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      draft_(path_.string() + ".partial"),
      descriptor_(open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(draft_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void AtomicFile::commit() {
  check(fsync(descriptor_) == 0);
  check(std::rename(draft_.c_str(), path_.c_str()) == 0);
  close(std::exchange(descriptor_, -1));
}

void AtomicFile::check(bool succeeded) const {
  const int cause = errno;
  if (!succeeded) fail("cannot write {}: {}", path_.string(), std::generic_category().message(cause));
}

}  // namespace quern

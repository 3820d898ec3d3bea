#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <quern/core/error.h>
#include <quern/core/io/mapped_file.h>

namespace quern {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  const auto refuse = [&](const std::string& reason) { reject("cannot read {}: {}", path_.string(), reason); };
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);
  if (error == std::errc::not_supported) refuse("it is not a regular file");
  if (error) refuse(error.message());

  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse(std::generic_category().message(errno));
  void* address = size_ == 0 ? nullptr : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) refuse(std::generic_category().message(cause));
  if (address == nullptr) return;
  data_.reset(static_cast<std::byte*>(address), [size = size_](std::byte* data) { munmap(data, size); });
}

}  // namespace quern

// The safetensors format, on host memory: the header's length, a JSON header, and then every tensor's bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <quern/core/dtype.h>
#include <quern/core/io/atomic_file.h>
#include <quern/core/io/mapped_file.h>
#include <quern/core/shape.h>

namespace quern::safetensors {

using Metadata = std::map<std::string, std::string>;

/// A tensor in a file, which it keeps mapped.
struct StoredTensor {
  std::string dtype;  ///< as the format spells it, such as "BF16"
  std::vector<int64_t> shape;
  int64_t numel = 0;
  std::span<const std::byte> bytes;
  std::shared_ptr<const MappedFile> file;

  /// Whether `read` can convert it: true of F32, F16 and BF16.
  bool is_readable() const;
  /// Fills `out` with the elements from `first` on, in row-major order. Touches no other part of the file.
  void read(int64_t first, std::span<float> out) const;
  std::vector<float> values() const;
};

class Reader {
 public:
  /// Checks the whole header, and throws an InputError that names the file if it breaks the format.
  explicit Reader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_->path(); }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const StoredTensor& at(const std::string& name) const;
  const Metadata& metadata() const { return metadata_; }

 private:
  void read_header();

  std::shared_ptr<const MappedFile> file_;
  std::map<std::string, StoredTensor> tensors_;
  Metadata metadata_;
};

struct Entry {
  std::string name;
  Shape shape;
  DType dtype = DType::f32;  ///< f32 or bf16
};

/// Writes the header first, so that only one tensor need be in memory at a time.
class Writer {
 public:
  Writer(const std::filesystem::path& path, std::vector<Entry> entries, const Metadata& metadata = {});

  /// The whole of the next entry, which is rounded to its dtype.
  void write(std::span<const float> values);
  /// The file appears only now.
  void commit();

 private:
  AtomicFile file_;
  std::vector<Entry> entries_;
  size_t next_ = 0;
};

}  // namespace quern::safetensors

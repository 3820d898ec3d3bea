// index.json: which file holds which elements of each tensor, and the checksums of all that a checkpoint holds.
#pragma once

#include <span>
#include <string_view>

#include <quern/dist/checkpoint.h>

namespace quern::dist::checkpoint {

inline constexpr int64_t format_version = 1;
inline constexpr const char* index_name = "index.json";
/// A piece has one checksum for each block of this many elements, so that a part of it can be checked by itself.
inline constexpr int64_t block_elements = int64_t{1} << 20;

/// A range of a flattened f32 tensor. Its file holds it under the tensor's name.
struct Piece {
  std::string file;
  int64_t begin = 0;
  int64_t count = 0;
  std::vector<std::string> checksums;
};

struct SavedTensor {
  std::vector<int64_t> shape;
  std::vector<Piece> pieces;  ///< in order, without gap or overlap
};
using SavedTensors = std::map<std::string, SavedTensor>;

struct Index {
  nn::OptimizerCounters optimizer;
  std::optional<double> score;
  Texts notes;
  Texts files;  ///< each one's checksum
  SavedTensors tensors;
  std::string identity;  ///< of an index that was read: the checksum of its text
};

/// Whether it names a file within the checkpoint's folder.
bool is_file_name(std::string_view name);

/// XXH3, 64 bits, in hexadecimal.
std::string checksum(std::span<const std::byte> bytes);
std::string checksum(std::string_view text);

/// The first line of an index, in every version of the format: the checksum of all that follows it.
std::string seal_of(std::string_view rest);

/// Both throw DamagedCheckpoint, and a plain InputError for a later version of the format.
Index parse_index(std::string_view text);
Index read_index(const std::filesystem::path& folder);
/// Replaces the index atomically.
void write_index(const std::filesystem::path& folder, const Index& index);

/// How ranks tell each other what they wrote. Merging takes the ranks' texts in any order.
std::string encode(const SavedTensors& tensors);
SavedTensors merge(const std::vector<std::string>& encoded);

}  // namespace quern::dist::checkpoint

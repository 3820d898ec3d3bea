#include <quern/core/io/safetensors.h>
#include <quern/core/launch.h>
#include <quern/core/portable.h>
#include <quern/core/runtime/runtime.h>
#include <quern/dist/checkpoint/snapshot.h>

namespace quern::dist::checkpoint {
namespace {

int64_t room_for(const Tensor& x) { return round_up(x.byte_count(), sizeof(float)); }

/// Files hold f32 alone, so that an optimizer can read them whatever it keeps its moments in.
std::span<const float> as_floats(std::span<const std::byte> bytes, DType dtype, std::vector<float>& spare) {
  const size_t count = bytes.size() / size_of(dtype);
  if (dtype == DType::f32) return {reinterpret_cast<const float*>(bytes.data()), count};
  const std::span narrow(reinterpret_cast<const BFloat16*>(bytes.data()), count);
  spare = std::vector<float>(narrow.begin(), narrow.end());
  return spare;
}

}  // namespace

Snapshot::Snapshot(const std::vector<Holding>& holdings, Device device) : device_(device) {
  for (const auto& [name, parameter, values, is_moment] : holdings) {
    if (parameter.shard().counted && values.numel() > 0)
      parts_.push_back({name, parameter.shape(), parameter.shard().begin, values});
  }
}

void Snapshot::prepare() {
  if (parts_.empty()) return;
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += room_for(part.source);
  try {
    memory_ = runtime::Runtime::of(device_).backend().allocate_on_host(bytes);
  } catch (const std::exception& error) {
    fail("out of host memory for the copy of this rank's shard that a checkpoint needs: {}", error.what());
  }
  for (std::byte* next = memory_.get(); Part& part : parts_) {
    part.copy = {next, static_cast<size_t>(part.source.byte_count())};
    next += room_for(part.source);
  }
}

std::shared_future<void> Snapshot::take() const {
  runtime::Runtime& runtime = runtime::Runtime::of(device_);
  const StreamScope scope(Stream::named("checkpoint", device_));
  // Made first, since a kernel after the copies would wait for a multiprocessor to come free.
  const Tensor end = Tensor::zeros({}, DType::f32, device_);
  for (const Part& part : parts_) {
    require(!part.copy.empty(), "a checkpoint cannot be saved, since there was no host memory for it");
    Launch launch("snapshot");
    launch.submit(runtime.backend().download({launch.read(part.source).bytes, part.copy.size()}, part.copy.data()));
  }
  // Waiting through the runtime would keep the training thread from launching.
  const auto done = std::make_shared<std::promise<void>>();
  const std::shared_future<void> result = done->get_future();
  end.when_ready([done](std::span<const float> /*values*/) { done->set_value(); });
  return result;
}

SavedTensors Snapshot::write(const std::filesystem::path& file) const {
  if (parts_.empty()) return {};
  std::vector<safetensors::Entry> entries;
  entries.reserve(parts_.size());
  for (const Part& part : parts_) entries.push_back({part.name, {part.source.numel()}});
  safetensors::Writer writer(file, std::move(entries));
  SavedTensors saved;
  for (const auto& [name, shape, begin, source, copy] : parts_) {
    std::vector<float> spare;
    const std::span values = as_floats(copy, source.dtype(), spare);
    Piece piece{file.filename(), begin, std::ssize(values)};
    for (int64_t first = 0; first < piece.count; first += block_elements) {
      const std::span block = values.subspan(first, std::min(block_elements, piece.count - first));
      piece.checksums.push_back(checksum(std::as_bytes(block)));
    }
    writer.write(values);
    saved[name] = {{shape.begin(), shape.end()}, {std::move(piece)}};
  }
  writer.commit();
  return saved;
}

}  // namespace quern::dist::checkpoint

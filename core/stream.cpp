#include <array>
#include <optional>
#include <utility>

#include <quern/core/runtime/runtime.h>
#include <quern/core/stream.h>

namespace quern {
namespace {

std::optional<Stream>& scoped(Device device) {
  thread_local std::array<std::optional<Stream>, 2> streams;
  return streams[std::to_underlying(device)];
}

}  // namespace

Stream Stream::named(std::string_view name, Device device) {
  return {device, runtime::Runtime::of(device).stream_index(name)};
}

Stream Stream::current(Device device) { return scoped(device).value_or(Stream(device, 0)); }

std::string Stream::name() const { return runtime::Runtime::of(device_).stream_name(index_); }

StreamScope::StreamScope(Stream stream) : outer_(Stream::current(stream.device())) { scoped(stream.device()) = stream; }

StreamScope::~StreamScope() { scoped(outer_.device()) = outer_; }

}  // namespace quern

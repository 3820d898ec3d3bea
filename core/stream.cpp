#include <quern/core/runtime/runtime.h>
#include <quern/core/stream.h>

namespace quern {
namespace {

thread_local std::optional<Stream> scoped;

}  // namespace

Stream Stream::named(std::string_view name, Device device) {
  return {device, runtime::Runtime::of(device).stream_index(name)};
}

Stream Stream::current(Device device) { return scoped && scoped->device() == device ? *scoped : Stream(device, 0); }

std::string Stream::name() const { return runtime::Runtime::of(device_).stream_name(index_); }

StreamScope::StreamScope(Stream stream) : outer_(std::exchange(scoped, stream)) {}

StreamScope::~StreamScope() { scoped = outer_; }

}  // namespace quern

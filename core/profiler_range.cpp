#include <atomic>

#include <quern/build_options.h>
#include <quern/core/profiler_range.h>

#if QUERN_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace quern {
namespace {

std::atomic<int64_t> open_ranges = 0;

}  // namespace

ProfilerRange::ProfilerRange([[maybe_unused]] const std::string& name) {
  ++open_ranges;
#if QUERN_WITH_CUDA
  id_ = nvtxRangeStartA(name.c_str());
#endif
}

ProfilerRange::~ProfilerRange() {
  --open_ranges;
#if QUERN_WITH_CUDA
  nvtxRangeEnd(id_);
#endif
}

int64_t ProfilerRange::open_count() { return open_ranges; }

}  // namespace quern

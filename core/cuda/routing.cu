// Integers only, so atomics leave the results exact. The sort is a counting sort: one warp numbers the ids of each
// chunk in order, and a scan over groups and then chunks says where each such run begins.
#include <algorithm>

#include <cub/device/device_scan.cuh>
#include <cub/warp/warp_scan.cuh>

#include <quern/core/cuda/fault.cuh>
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/routing.h>

namespace quern::cuda {
namespace {

constexpr int block_warps = block_size / warp_size;

/// Whether `id` names something. One past the limit is also reported.
QUERN_DEVICE bool is_named(int32_t id, int64_t limit, IndexFault* fault) {
  return id >= 0 && check_index(id, limit, fault);
}

void set_bytes(int32_t* to, int64_t count, int byte) {
  check(cudaMemsetAsync(to, byte, count * sizeof(int32_t), stream()));
}

/// A warp takes a row, and finds the largest key below the last one, k times.
__global__ void top_k_kernel(const float* scores, int32_t* chosen, int64_t rows, int64_t width, int64_t k) {
  const int64_t row = thread_index() / warp_size;
  const unsigned lane = threadIdx.x % warp_size;
  if (row >= rows) return;
  uint64_t last = ~uint64_t{0};
  for (int64_t j = 0; j < k; ++j) {
    uint64_t best = 0;
    for (int64_t i = lane; i < width; i += warp_size) {
      const uint64_t key = choice_key(scores[row * width + i], i);
      if (key < last && key > best) best = key;
    }
    last = reduce_lanes(best, warp_size, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
    if (lane == 0) chosen[row * k + j] = index_in_key(last);
  }
}

constexpr int64_t counted_span = 8 * block_size;

/// A block takes one span of a row. It counts the lower ids, which is usually all, in shared memory.
__global__ void count_ids_kernel(const int32_t* ids, int32_t* counts, int64_t width, int64_t limit, IndexFault* fault) {
  constexpr int shared_ids = 1024;
  __shared__ int32_t partial[shared_ids];
  const int64_t spans = ceil_div(width, counted_span);
  const int64_t row = blockIdx.x / spans;
  const int64_t begin = blockIdx.x % spans * counted_span;
  int32_t* total = counts + row * limit;
  for (unsigned id = threadIdx.x; id < shared_ids; id += block_size) partial[id] = 0;
  __syncthreads();
  for (int64_t i = begin + threadIdx.x; i < std::min(begin + counted_span, width); i += block_size) {
    const int32_t id = ids[row * width + i];
    if (is_named(id, limit, fault)) atomicAdd(id < shared_ids ? partial + id : total + id, 1);
  }
  __syncthreads();
  for (unsigned id = threadIdx.x; id < shared_ids; id += block_size) {
    if (partial[id] > 0) atomicAdd(total + id, partial[id]);
  }
}

__global__ void add_counts_kernel(const int32_t* counts, int32_t* total, int64_t count) {
  if (const int64_t i = thread_index(); i < count) total[i] += counts[i];
}

struct Sort {
  static constexpr int64_t chunk = 8 * warp_size;

  const int32_t* ids;
  int64_t count;
  int64_t groups;
  GroupSizes sizes;
  int32_t* runs;  ///< [groups, chunks] and one more: first each run's length, and then the ids before it
  int32_t* places;

  QUERN_PORTABLE int64_t chunks() const { return ceil_div(count, chunk); }
  QUERN_DEVICE int32_t& run(int64_t group, int64_t element) const { return runs[group * chunks() + element / chunk]; }
  QUERN_DEVICE auto before() const {
    return [this](int64_t group) -> int64_t { return run(group, 0); };
  }
};

/// Leaves each element's position within its run in `places`, or -1.
__global__ void number_runs_kernel(Sort sort, IndexFault* fault) {
  const unsigned lane = threadIdx.x % warp_size;
  const int64_t begin = thread_index() / warp_size * Sort::chunk;
  for (int64_t first = begin; first < std::min(begin + Sort::chunk, sort.count); first += warp_size) {
    const int64_t i = first + lane;
    const int32_t id = i < sort.count ? sort.ids[i] : -1;
    const bool named = is_named(id, sort.groups, fault);
    const unsigned peers = __match_any_sync(whole_warp, id);
    const int lower_peers = __popc(peers & ((1U << lane) - 1));
    int32_t earlier = 0;
    if (named && lower_peers == 0) earlier = atomicAdd(&sort.run(id, i), __popc(peers));
    earlier = __shfl_sync(whole_warp, earlier, __ffs(static_cast<int>(peers)) - 1);
    if (i < sort.count) sort.places[i] = named ? earlier + lower_peers : -1;
    __syncwarp();  // another lane may add to the same run next
  }
}

/// One warp.
__global__ void starts_kernel(Sort sort, int32_t* counts, int32_t* starts) {
  __shared__ cub::WarpScan<int32_t>::TempStorage storage;
  int32_t start = 0;
  for (int64_t group = threadIdx.x; group - threadIdx.x <= sort.groups; group += warp_size) {
    const bool exists = group < sort.groups;
    if (exists) counts[group] = sort.run(group + 1, 0) - sort.run(group, 0);
    int32_t earlier = 0;
    int32_t total = 0;
    const auto rows = static_cast<int32_t>(exists ? sort.sizes.padded(group, sort.before()) : 0);
    cub::WarpScan<int32_t>(storage).ExclusiveSum(rows, earlier, total);
    if (group <= sort.groups) starts[group] = start + earlier;
    start += total;
  }
}

__global__ void place_kernel(Sort sort, const int32_t* starts, int32_t* sources) {
  const int64_t i = thread_index();
  if (i >= sort.count || sort.places[i] < 0) return;
  const int64_t id = sort.ids[i];
  const int64_t index = (sort.run(id, i) - sort.run(id, 0)) + sort.places[i];
  const int64_t row = starts[id] + index;
  const bool fits = index < sort.sizes.used(id, sort.before());
  sort.places[i] = fits ? static_cast<int32_t>(row) : -1;
  if (fits) sources[row] = static_cast<int32_t>(i);
}

/// Threads that write the same element of `needs` write the same value.
__global__ void find_owners_kernel(const int32_t* chosen, int32_t* needs, int64_t count, int64_t k, int64_t ranks,
                                   int64_t experts_per_rank, IndexFault* fault) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const int32_t owner =
      is_named(chosen[i], ranks * experts_per_rank, fault) ? owner_of(chosen[i], experts_per_rank) : -1;
  if (owner >= 0) needs[i / k * ranks + owner] = owner;
}

__global__ void localize_kernel(const int32_t* chosen, const int32_t* sources, int32_t* local, int64_t count, int64_t k,
                                int64_t ranks, int64_t experts_per_rank) {
  const int64_t i = thread_index();
  if (i < count) local[i] = local_choice(chosen, k, sources[i / k], i % k, ranks, experts_per_rank);
}

}  // namespace

void top_k(In scores, Out chosen) {
  top_k_kernel<<<blocks_for(scores.shape[0], block_warps), block_size, 0, stream()>>>(
      scores.data<float>(), chosen.data<int32_t>(), scores.shape[0], scores.shape[1], chosen.shape[1]);
}

void count_ids(In ids, Out counts) {
  set_bytes(counts.data<int32_t>(), counts.numel(), 0);
  const auto blocks = static_cast<unsigned>(ids.shape[0] * ceil_div(ids.shape[1], counted_span));
  count_ids_kernel<<<blocks, block_size, 0, stream()>>>(ids.data<int32_t>(), counts.data<int32_t>(), ids.shape[1],
                                                        counts.shape[1], index_fault("count_ids"));
}

void add_counts(In counts, Out total) {
  add_counts_kernel<<<blocks_for(total.numel()), block_size, 0, stream()>>>(counts.data<int32_t>(),
                                                                            total.data<int32_t>(), total.numel());
}

void sort_into_groups(In ids, GroupSizes sizes, Out counts, Out starts, Out places, Out sources) {
  Sort sort{ids.data<int32_t>(), ids.numel(), counts.numel(), sizes, nullptr, places.data<int32_t>()};
  const int64_t runs = sort.groups * sort.chunks() + 1;
  sort.runs = scratch<int32_t>(runs);
  set_bytes(sort.runs, runs, 0);
  set_bytes(sources.data<int32_t>(), sources.numel(), 0xff);
  number_runs_kernel<<<blocks_for(sort.chunks(), block_warps), block_size, 0, stream()>>>(sort,
                                                                                          index_fault("expert_mlp"));

  size_t bytes = 0;
  check(cub::DeviceScan::ExclusiveSum(nullptr, bytes, sort.runs, runs, stream()));
  check(cub::DeviceScan::ExclusiveSum(scratch_bytes(static_cast<int64_t>(bytes)), bytes, sort.runs, runs, stream()));
  starts_kernel<<<1, warp_size, 0, stream()>>>(sort, counts.data<int32_t>(), starts.data<int32_t>());
  place_kernel<<<blocks_for(sort.count), block_size, 0, stream()>>>(sort, starts.data<int32_t>(),
                                                                    sources.data<int32_t>());
}

void find_owners(In chosen, int64_t experts_per_rank, Out needs) {
  set_bytes(needs.data<int32_t>(), needs.numel(), 0xff);
  find_owners_kernel<<<blocks_for(chosen.numel()), block_size, 0, stream()>>>(
      chosen.data<int32_t>(), needs.data<int32_t>(), chosen.numel(), chosen.shape[1], needs.shape[1], experts_per_rank,
      index_fault("route_to_ranks"));
}

void localize_choices(In chosen, In sources, int64_t experts_per_rank, Out local) {
  localize_kernel<<<blocks_for(local.numel()), block_size, 0, stream()>>>(
      chosen.data<int32_t>(), sources.data<int32_t>(), local.data<int32_t>(), local.numel(), chosen.shape[1],
      local.shape[0], experts_per_rank);
}

}  // namespace quern::cuda

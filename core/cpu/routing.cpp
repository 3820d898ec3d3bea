#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/routing.h>

namespace quern::cpu {
namespace {

template <class Byte>
auto integers(const View<Byte>& x) {
  return std::span(x.template data<int32_t>(), x.numel());
}

void count(const char* kernel, std::span<const int32_t> ids, std::span<int32_t> counts) {
  std::ranges::fill(counts, 0);
  for (const int32_t id : ids) {
    require(id < std::ssize(counts), "{}: index {} is out of range for size {}", kernel, id, counts.size());
    if (id >= 0) ++counts[id];
  }
}

}  // namespace

void top_k(In scores, Out chosen) {
  const int64_t width = scores.shape[1];
  const int64_t k = chosen.shape[1];
  parallel_for(scores.shape[0], width, [&](int64_t begin, int64_t end) {
    std::vector<uint64_t> keys(width);
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < width; ++i) keys[i] = choice_key(scores.data<float>()[row * width + i], i);
      std::ranges::partial_sort(keys, keys.begin() + k, std::greater());
      std::transform(keys.begin(), keys.begin() + k, chosen.data<int32_t>() + row * k, index_in_key);
    }
  });
}

void count_ids(In ids, Out counts) {
  const int64_t width = ids.shape[1];
  const int64_t limit = counts.shape[1];
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    count("count_ids", integers(ids).subspan(row * width, width), integers(counts).subspan(row * limit, limit));
  }
}

void add_counts(In counts, Out total) {
  std::ranges::transform(integers(total), integers(counts), total.data<int32_t>(), std::plus());
}

void sort_into_groups(In ids, GroupSizes sizes, Out counts, Out starts, Out places, Out sources) {
  // Launches that are already queued will index with these, even if a bad id ends this one.
  std::ranges::fill(integers(starts), 0);
  std::ranges::fill(integers(places), -1);
  std::ranges::fill(integers(sources), -1);
  count("expert_mlp", integers(ids), integers(counts));

  const auto first = integers(starts);
  std::vector<int64_t> earlier(first.size());
  std::partial_sum(integers(counts).begin(), integers(counts).end(), earlier.begin() + 1);
  const auto before = [&](int64_t group) { return earlier[group]; };
  for (int64_t group = 0; group < counts.numel(); ++group) {
    first[group + 1] = first[group] + static_cast<int32_t>(sizes.padded(group, before));
  }
  std::vector<int32_t> next(first.begin(), first.end());
  for (int32_t i = 0; const int32_t id : integers(ids)) {
    if (id >= 0 && next[id] - first[id] < sizes.used(id, before)) {
      places.data<int32_t>()[i] = next[id];
      sources.data<int32_t>()[next[id]++] = i;
    }
    ++i;
  }
}

void find_owners(In chosen, int64_t experts_per_rank, Out needs) {
  const int64_t k = chosen.shape[1];
  const int64_t ranks = needs.shape[1];
  std::ranges::fill(integers(needs), -1);
  for (int64_t i = 0; const int32_t expert : integers(chosen)) {
    require(expert < ranks * experts_per_rank, "route_to_ranks: index {} is out of range for size {}", expert,
            ranks * experts_per_rank);
    const int32_t owner = owner_of(expert, experts_per_rank);
    if (owner >= 0) needs.data<int32_t>()[i / k * ranks + owner] = owner;
    ++i;
  }
}

void localize_choices(In chosen, In sources, int64_t experts_per_rank, Out local) {
  const int64_t k = chosen.shape[1];
  for (int64_t i = 0; i < local.numel(); ++i) {
    local.data<int32_t>()[i] = local_choice(chosen.data<int32_t>(), k, sources.data<int32_t>()[i / k], i % k,
                                            local.shape[0], experts_per_rank);
  }
}

}  // namespace quern::cpu

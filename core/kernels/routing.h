// Which rows go where. Tensors are contiguous, and all but the scores are i32. A negative id stands for none; one past
// its limit is an error, and touches no memory.
#pragma once

#include <bit>

#include <quern/core/kernel.h>
#include <quern/core/portable.h>

namespace quern {

/// chosen[t, :] = the indices of the largest `choice_key`s of f32 scores[t, :], in descending order.
QUERN_KERNEL(top_k, In scores, Out chosen)

/// counts[g, id] = how often ids[g, :] holds id.
QUERN_KERNEL(count_ids, In ids, Out counts)
QUERN_KERNEL(add_counts, In counts, Out total)

/// How many rows groups get: `capacity` each; or if that is 0, what they need until they have `room` in all, and then
/// padding up to a multiple of `alignment`. `before(g)` is the number of ids below g.
struct GroupSizes {
  int64_t capacity = 0;
  int64_t room = 0;
  int64_t alignment = 1;

  template <class F>
  QUERN_PORTABLE int64_t used(int64_t group, F before) const {
    const auto within = [](int64_t count, int64_t limit) { return count < limit ? count : limit; };
    if (capacity > 0) return within(before(group + 1) - before(group), capacity);
    return within(before(group + 1), room) - within(before(group), room);
  }
  template <class F>
  QUERN_PORTABLE int64_t padded(int64_t group, F before) const {
    return capacity > 0 ? capacity : round_up(used(group, before), alignment);
  }
};

/// A stable sort that gives each element of `ids` a row in the group that it names. Group g needs counts[g] rows, and
/// has those from starts[g] up to starts[g + 1]. `places` gets each element's row and `sources` each row's element,
/// or -1.
QUERN_KERNEL(sort_into_groups, In ids, GroupSizes sizes, Out counts, Out starts, Out places, Out sources)

/// needs[t, r] = r if rank r holds one of the experts chosen[t, :], or else -1.
QUERN_KERNEL(find_owners, In chosen, int64_t experts_per_rank, Out needs)
/// local[r, i, :] = the choices of the token in that row, as rank r numbers them. `sources` indexes `needs`.
QUERN_KERNEL(localize_choices, In chosen, In sources, int64_t experts_per_rank, Out local)

/// Orders by score, NaN last, and then by lowest index. No two of a row's keys are equal, and none is 0 or ~0.
QUERN_PORTABLE uint64_t choice_key(float score, int64_t index) {
  constexpr uint32_t sign = 0x80000000U;
  const auto bits = std::bit_cast<uint32_t>(score);
  uint32_t order = bits > sign ? ~bits : bits | sign;  // the two zeros meet
  if ((bits & ~sign) > 0x7f800000U) order = 0;
  return uint64_t{order} << 32U | ~static_cast<uint32_t>(index);
}

QUERN_PORTABLE int32_t index_in_key(uint64_t key) { return static_cast<int32_t>(~static_cast<uint32_t>(key)); }

QUERN_PORTABLE int32_t owner_of(int32_t expert, int64_t experts_per_rank) {
  return expert < 0 ? -1 : static_cast<int32_t>(expert / experts_per_rank);
}

/// Element j of the row of `localize_choices` that has this source.
QUERN_PORTABLE int32_t local_choice(const int32_t* chosen, int64_t k, int64_t source, int64_t j, int64_t ranks,
                                    int64_t experts_per_rank) {
  if (source < 0) return -1;
  const int64_t id = chosen[source / ranks * k + j] - source % ranks * experts_per_rank;
  return id >= 0 && id < experts_per_rank ? static_cast<int32_t>(id) : -1;
}

}  // namespace quern

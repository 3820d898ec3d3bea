#include <algorithm>
#include <bit>
#include <functional>

#include <quern/trainers/tokenizer/merges.h>

namespace quern::trainers::tokenizing {

Merges::Merges(size_t count) : slots_(std::bit_ceil(2 * count + 1)) {}

size_t Merges::slot_of(int32_t left, int32_t right) const {
  const uint64_t pair = static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
  for (size_t at = pair * 0x9E3779B97F4A7C15U >> 36U;; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.rank < 0 || (slot.left == left && slot.right == right)) return at;
  }
}

void Merges::add(int32_t left, int32_t right, int32_t result) {
  slots_[slot_of(left, right)] = {left, right, static_cast<int32_t>(results_.size())};
  results_.push_back(result);
}

void Merges::apply(std::vector<Token>& tokens, MergeScratch& scratch) const {
  constexpr int32_t absorbed = -1;
  auto& links = scratch.links;
  auto& queue = scratch.queue;
  const auto count = static_cast<int32_t>(tokens.size());
  const auto rank_at = [&](int32_t at) {
    if (at < 0 || tokens[at].id == absorbed || links[at].next == count) return -1;
    return slots_[slot_of(tokens[at].id, tokens[links[at].next].id)].rank;
  };
  const auto offer = [&](int32_t at) {
    const int32_t rank = rank_at(at);
    if (rank < 0) return;
    queue.push_back(static_cast<uint64_t>(rank) << 32U | static_cast<uint32_t>(at));
    std::ranges::push_heap(queue, std::greater());
  };

  links.resize(count);
  queue.clear();
  for (int32_t at = 0; at < count; ++at) {
    links[at] = {at - 1, at + 1};
    offer(at);
  }
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const auto at = static_cast<int32_t>(queue.back());
    const int32_t result = results_[queue.back() >> 32U];
    queue.pop_back();
    // The pair may have changed since it was offered.
    const int32_t rank = rank_at(at);
    if (rank < 0 || results_[rank] != result) continue;

    const int32_t right = links[at].next;
    tokens[at].id = result;
    tokens[right].id = absorbed;
    links[at].next = links[right].next;
    if (links[at].next < count) links[links[at].next].previous = at;
    offer(links[at].previous);
    offer(at);
  }
  std::erase_if(tokens, [](const Token& token) { return token.id == absorbed; });
}

}  // namespace quern::trainers::tokenizing

#pragma once

#include <cstdint>
#include <vector>

namespace quern::trainers::tokenizing {

/// A token of a word, and the byte of the word at which it starts.
struct Token {
  int32_t id;
  uint32_t start;
};

/// Memory that `Merges::apply` reuses from word to word.
struct MergeScratch {
  struct Links {
    int32_t previous;
    int32_t next;
  };
  std::vector<Links> links;
  std::vector<uint64_t> queue;  ///< a rank in the high half, and a position in the low one
};

class Merges {
 public:
  explicit Merges(size_t count);

  /// Ranks below all that were added before.
  void add(int32_t left, int32_t right, int32_t result);
  /// Merges neighbours, the best rank first and among equals the leftmost, in O(n log n).
  void apply(std::vector<Token>& tokens, MergeScratch& scratch) const;

 private:
  struct Slot {
    int32_t left = -1;
    int32_t right = -1;
    int32_t rank = -1;
  };

  /// The pair's slot, or the free one that it would take.
  size_t slot_of(int32_t left, int32_t right) const;

  std::vector<Slot> slots_;
  std::vector<int32_t> results_;  ///< by rank
};

}  // namespace quern::trainers::tokenizing

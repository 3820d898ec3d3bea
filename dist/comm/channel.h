#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace quern::dist {

/// A line between the hosts of all ranks that no other traffic shares, so a thread can have one to itself.
class Channel {
 public:
  Channel(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Every rank's text, by rank. It waits for them all.
  virtual std::vector<std::string> share(const std::string& text) = 0;
  /// Sends `flags` off, and returns the union of those that all ranks gave in their call before this one. So it waits
  /// only for a rank that is a whole call behind. A lone rank gets its own flags at once.
  virtual uint32_t vote(uint32_t flags) = 0;

  /// These two never wait. `nudged_by` gives the sender of one nudge that has arrived.
  virtual void nudge(int rank) = 0;
  virtual std::optional<int> nudged_by() = 0;

 private:
  int rank_;
  int size_;
};

/// A base of any error that all ranks have, so that they can leave in good order.
class Agreed {};

template <class Kind>
class AgreedError final : public Kind, public Agreed {
 public:
  using Kind::Kind;
};

/// The same as for a World, and safe on any thread that has the channel to itself.
void together(Channel& channel, const std::function<void()>& work);

}  // namespace quern::dist

#include <algorithm>

#include <quern/core/error.h>
#include <quern/dist/comm/channel.h>

namespace quern::dist {

void together(Channel& channel, const std::function<void()>& work) {
  constexpr char input = 'i';
  std::string own;
  try {
    work();
  } catch (const std::exception& error) {
    own = fmt::format("{}{}", dynamic_cast<const InputError*>(&error) != nullptr ? input : '-', error.what());
  }
  const std::vector<std::string> all = channel.share(own);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return;
  const std::string where =
      std::ranges::count(all, *first) == channel.size() ? "" : fmt::format("on rank {}: ", first - all.begin());
  if (first->front() == input) throw AgreedError<InputError>(where + first->substr(1));
  throw AgreedError<Error>(where + first->substr(1));
}

}  // namespace quern::dist

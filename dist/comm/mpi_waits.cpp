#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <thread>

#include <quern/dist/comm/connect.h>

namespace quern::dist {

void wait_for(std::vector<MPI_Request>& requests) {
  for (int64_t tries = 0;; ++tries) {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) return;
    if (tries < 64) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(std::min<int64_t>(tries / 4, 200)));
    }
  }
}

std::vector<std::string> share_among(MPI_Comm members, const std::string& bytes) {
  int size = 0;
  MPI_Comm_size(members, &size);
  // Short texts travel with their lengths, and need no second round.
  struct Head {
    int length;
    std::array<char, 28> start;
  };
  Head own{static_cast<int>(bytes.size())};
  bytes.copy(own.start.data(), own.start.size());
  std::vector<Head> heads(size);
  std::vector<MPI_Request> request(1);
  MPI_Iallgather(&own, sizeof own, MPI_BYTE, heads.data(), sizeof own, MPI_BYTE, members, request.data());
  wait_for(request);
  const auto lengths = heads | std::views::transform(&Head::length) | std::ranges::to<std::vector>();
  std::vector<std::string> parts(size);
  if (std::ranges::max(lengths) <= std::ssize(own.start)) {
    for (int i = 0; i < size; ++i) parts[i].assign(heads[i].start.data(), lengths[i]);
    return parts;
  }

  std::vector<int> starts(size + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::string all(starts.back(), '\0');
  MPI_Iallgatherv(bytes.data(), own.length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR, members,
                  request.data());
  wait_for(request);
  for (int i = 0; i < size; ++i) parts[i] = all.substr(starts[i], lengths[i]);
  return parts;
}

}  // namespace quern::dist

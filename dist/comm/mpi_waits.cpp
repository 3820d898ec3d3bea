#include <algorithm>
#include <numeric>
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
  const auto length = static_cast<int>(bytes.size());
  std::vector<int> lengths(size);
  std::vector<MPI_Request> request(1);
  MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, members, request.data());
  wait_for(request);

  std::vector<int> starts(size + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::string all(starts.back(), '\0');
  MPI_Iallgatherv(bytes.data(), length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR, members,
                  request.data());
  wait_for(request);

  std::vector<std::string> parts(size);
  for (int i = 0; i < size; ++i) parts[i] = all.substr(starts[i], lengths[i]);
  return parts;
}

}  // namespace quern::dist

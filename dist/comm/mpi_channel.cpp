#include <quern/dist/comm/connect.h>
#include <quern/dist/comm/trail.h>

namespace quern::dist {
namespace {

class MpiChannel final : public Channel {
 public:
  MpiChannel(std::string_view name, MPI_Comm members, int rank, int size)
      : Channel(rank, size), members_(members), trail_(fmt::format("among the hosts (channel {})", name)) {}
  ~MpiChannel() override {
    wait_for(vote_);
    MPI_Comm_free(&members_);
  }

  std::vector<std::string> share(const std::string& text) override {
    std::vector<std::string> all;
    trail_.follow("all_gather", [&] { all = share_among(members_, text); });
    return all;
  }

  uint32_t vote(uint32_t flags) override {
    if (size() == 1) return flags;
    trail_.follow("all_reduce", [&] { wait_for(vote_); });
    const uint32_t agreed = std::exchange(flags_, flags);
    MPI_Iallreduce(MPI_IN_PLACE, &flags_, 1, MPI_UINT32_T, MPI_BOR, members_, vote_.data());
    return agreed;
  }

  void nudge(int rank) override {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, rank, 0, members_, &request);
    MPI_Request_free(&request);
  }

  std::optional<int> nudged_by() override {
    int arrived = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, members_, &arrived, &status);
    if (arrived == 0) return std::nullopt;
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, 0, members_, MPI_STATUS_IGNORE);
    return status.MPI_SOURCE;
  }

 private:
  MPI_Comm members_;
  Trail trail_;
  std::vector<MPI_Request> vote_{MPI_REQUEST_NULL};
  uint32_t flags_ = 0;
};

}  // namespace

std::unique_ptr<Channel> make_mpi_channel(std::string_view name, MPI_Comm members) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(members, &rank);
  MPI_Comm_size(members, &size);
  return std::make_unique<MpiChannel>(name, members, rank, size);
}

}  // namespace quern::dist

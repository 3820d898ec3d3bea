// MPI's default error handler ends the job with a message, so no return code is checked here.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <numeric>
#include <thread>

#include <sched.h>

#include <quern/build_options.h>
#include <quern/dist/comm/agreement.h>
#include <quern/dist/comm/connect.h>
#include <quern/dist/comm/trail.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

int share_of_cores(int ranks_on_host) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / ranks_on_host, 1, CPU_COUNT(&allowed));
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    require(finalized == 0, "dist::init: the job has ended; keep a World alive for as long as it is needed");
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    require(level == MPI_THREAD_MULTIPLE, "this MPI does not support MPI_THREAD_MULTIPLE");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank_on_host_);
    MPI_Comm_size(host, &ranks_on_host_);
    MPI_Comm_free(&host);

    if (settings().cpu_threads == 0) settings().cpu_threads = share_of_cores(ranks_on_host_);
  }

  ~MpiTransport() override {
    disconnect();
    MPI_Finalize();
  }

  void agree(const Statement& statement) override { agree_over(channel("agreement"), statement); }

  void end_other_ranks(int status) override { MPI_Abort(MPI_COMM_WORLD, status); }

  void use_gpu() override {
    if (gpu_count() == 0) reject("CUDA was asked for, but rank {} has no GPU", rank);
    select_gpu(rank_on_host_ % gpu_count());
#if QUERN_WITH_CUDA
    configure_nccl(rank, ranks_on_host_ == size);
#endif
  }

 private:
  std::unique_ptr<Channel> open(std::string_view name) override { return make_mpi_channel(name, rank, size); }

  std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) override {
    std::unique_ptr<Communicator> made;
    connecting_.follow("connecting", [&] { made = make_communicator(members, position, stream); });
    return made;
  }

  std::unique_ptr<Communicator> make_communicator(const std::vector<int>& members, int position, Stream stream) {
    const auto count = static_cast<int>(members.size());
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm communicator = MPI_COMM_NULL;
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Group_incl(all, count, members.data(), &some);
    MPI_Comm_create_group(MPI_COMM_WORLD, some, 0, &communicator);
    MPI_Group_free(&some);
    MPI_Group_free(&all);
#if QUERN_WITH_CUDA
    if (device == Device::cuda) return make_nccl_communicator(communicator, position, count, stream);
#endif
    return make_mpi_communicator(communicator, position, count, stream);
  }

  Trail connecting_{"a new group"};
  int rank_on_host_ = 0;
  int ranks_on_host_ = 1;
};

/// Closing waits for the other ranks, which may be waiting for one that has failed. So a failing rank just leaves,
/// and the launcher ends the job.
void close_unless_failing(Transport* transport) {
  if (std::uncaught_exceptions() > 0) return;
  try {
    transport->agree({"leaves the job"});
    synchronize(transport->device);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error on rank {}: {}\n", transport->rank, error.what());
    transport->end_other_ranks(1);
  }
  delete transport;
}

}  // namespace

std::shared_ptr<Transport> make_mpi_transport() { return {new MpiTransport, close_unless_failing}; }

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

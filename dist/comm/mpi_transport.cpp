// MPI's default error handler ends the job with a message, so no return code is checked here.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include <quern/build_options.h>
#include <quern/core/process.h>
#include <quern/dist/comm/agreement.h>
#include <quern/dist/comm/connect.h>
#include <quern/dist/comm/trail.h>
#include <quern/dist/comm/transport.h>
#include <quern/dist/launcher.h>

namespace quern::dist {
namespace {

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    require(finalized == 0, "dist::init: the job has ended; keep a World alive for as long as it is needed");
    leave_default_binding();
    // With its fast boxes, Open MPI 6.0.0rc2 never finishes some collectives between the ranks of a host.
    if (OMPI_MAJOR_VERSION == 6) setenv("OMPI_MCA_btl_sm_fbox_max", "0", /*overwrite=*/0);
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    require(level == MPI_THREAD_MULTIPLE, "this MPI does not support MPI_THREAD_MULTIPLE");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank_on_host_);
    MPI_Comm_size(host, &ranks_on_host_);
    const cpu_set_t own = allowed_cores();
    const std::vector<std::string> cores = share_among(host, {reinterpret_cast<const char*>(&own), sizeof own});
    MPI_Comm_free(&host);
    const auto sharers = static_cast<int>(std::ranges::count(cores, cores[rank_on_host_]));
    if (settings().cpu_threads == 0) settings().cpu_threads = std::max(usable_cores() / sharers, 1);

    agreements_[{}] = open("agreement");
  }

  ~MpiTransport() override {
    disconnect();
    agreements_.clear();
    MPI_Finalize();
  }

  void end_other_ranks(int status) override { MPI_Abort(MPI_COMM_WORLD, status); }

  void use_gpu() override {
    if (gpu_count() == 0) reject("CUDA was asked for, but rank {} has no GPU", rank);
    select_gpu(rank_on_host_ % gpu_count());
#if QUERN_WITH_CUDA
    configure_nccl(rank, ranks_on_host_ == size);
#endif
  }

 private:
  bool compare(const Statement& statement, const std::vector<int>& among) override {
    if (among.size() == 1) return statement.flag;
    std::unique_ptr<Channel>& channel = agreements_[among];
    if (!channel) channel = make_mpi_channel("agreement in a stage", join(among));
    return agree_over(*channel, rank, statement);
  }

  std::unique_ptr<Channel> open(std::string_view name) override {
    MPI_Comm all = MPI_COMM_NULL;
    std::vector<MPI_Request> request(1);
    MPI_Comm_idup(MPI_COMM_WORLD, &all, request.data());
    connecting_.follow("connecting", [&] { wait_for(request); });
    return make_mpi_channel(name, all);
  }

  std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) override {
    const auto count = static_cast<int>(members.size());
    MPI_Comm joined = join(members);
    std::unique_ptr<Communicator> made;
#if QUERN_WITH_CUDA
    if (device == Device::cuda)
      connecting_.follow("connecting", [&] { made = make_nccl_communicator(joined, position, count, stream); });
#endif
    return made ? std::move(made) : make_mpi_communicator(joined, position, count, stream);
  }

  MPI_Comm join(const std::vector<int>& members) {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm joined = MPI_COMM_NULL;
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &some);
    connecting_.follow("connecting", [&] { MPI_Comm_create_group(MPI_COMM_WORLD, some, 0, &joined); });
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    return joined;
  }

  std::map<std::vector<int>, std::unique_ptr<Channel>> agreements_;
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

}  // namespace quern::dist

#include <cstdlib>
#include <cstring>
#include <set>

#include <nccl.h>

#include <quern/core/cuda/context.h>
#include <quern/dist/comm/connect.h>
#include <quern/dist/comm/library_communicator.h>

namespace quern::dist {
namespace {

void check(ncclResult_t result) {
  if (result != ncclSuccess) fail("NCCL: {}. {}", ncclGetErrorString(result), ncclGetLastError(nullptr));
}

ncclDataType_t type_of(DType dtype) {
  if (dtype == DType::f32) return ncclFloat32;
  return dtype == DType::i32 ? ncclInt32 : ncclBfloat16;
}

/// NCCL is held to this many multiprocessors, so that matrix products can plan around it.
constexpr LinkModel assumed_link{.multiprocessors = 16};

class NcclCommunicator final : public LibraryCommunicator {
 public:
  NcclCommunicator(MPI_Comm members, int rank, int size, Stream stream)
      : LibraryCommunicator(rank, size, stream, assumed_link) {
    ncclUniqueId id{};
    if (rank == 0) check(ncclGetUniqueId(&id));
    std::memcpy(&id, share_among(members, {id.internal, sizeof id}).front().data(), sizeof id);
    MPI_Comm_free(&members);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = assumed_link.multiprocessors;
    check(ncclCommInitRankConfig(&handle_, size, id, rank, &config));
  }
  ~NcclCommunicator() override { ncclCommDestroy(handle_); }

 private:
  void run_all_gather(const In& part, const Out& whole) override {
    check(ncclAllGather(part.bytes, whole.bytes, part.numel(), type_of(part.dtype), handle_, cuda::stream()));
  }

  void run_reduce_scatter(const In& whole, const Out& part) override {
    check(ncclReduceScatter(whole.bytes, part.bytes, part.numel(), type_of(part.dtype), ncclSum, handle_,
                            cuda::stream()));
  }

  void run_all_reduce(const Out& x, Reduction reduction) override {
    check(ncclAllReduce(x.bytes, x.bytes, x.numel(), type_of(x.dtype), reduction == Reduction::sum ? ncclSum : ncclMax,
                        handle_, cuda::stream()));
  }

  void run_exchange(const Sends& sends, const Receives& receives) override {
    check(ncclGroupStart());
    for (const auto& [x, peer] : sends)
      check(ncclSend(x.bytes, x.numel(), type_of(x.dtype), peer, handle_, cuda::stream()));
    for (const auto& [x, peer] : receives)
      check(ncclRecv(x.bytes, x.numel(), type_of(x.dtype), peer, handle_, cuda::stream()));
    check(ncclGroupEnd());
  }

  ncclComm_t handle_ = nullptr;
};

}  // namespace

void configure_nccl(int rank, bool one_host) {
  // Several communicators are in flight at once, which is safe only if their kernels start in the order of issue.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);

  synchronize(Device::cuda);  // opens the GPU, and makes it this thread's
  const auto& uuid = cuda::properties().uuid.bytes;
  const std::vector<std::string> gpus = share_among(MPI_COMM_WORLD, {uuid, sizeof uuid});
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) return;

  // NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over sockets.
  setenv("NCCL_HOSTID", fmt::format("quern-rank-{}", rank).c_str(), /*overwrite=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/0);
  if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
}

std::unique_ptr<Communicator> make_nccl_communicator(MPI_Comm members, int rank, int size, Stream stream) {
  return std::make_unique<NcclCommunicator>(members, rank, size, stream);
}

}  // namespace quern::dist

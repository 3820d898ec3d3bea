#include <algorithm>
#include <limits>

#include <quern/dist/comm/connect.h>
#include <quern/dist/comm/library_communicator.h>

namespace quern::dist {
namespace {

MPI_Datatype type_of(DType dtype) {
  if (dtype == DType::f32) return MPI_FLOAT;
  return dtype == DType::i32 ? MPI_INT32_T : MPI_UINT16_T;
}

int count_of(const auto& view) {
  require(view.numel() <= std::numeric_limits<int>::max(), "MPI cannot move {} elements at once; use smaller units",
          view.numel());
  return static_cast<int>(view.numel());
}

class MpiCommunicator final : public LibraryCommunicator {
 public:
  MpiCommunicator(MPI_Comm members, int rank, int size, Stream stream)
      : LibraryCommunicator(rank, size, stream, {.multiprocessors = 0}), members_(members) {}
  ~MpiCommunicator() override { MPI_Comm_free(&members_); }

 private:
  void run_all_gather(const In& part, const Out& whole) override {
    const bool in_place = part.bytes == whole.bytes + rank() * part.byte_count();
    std::vector<MPI_Request> request(1);
    MPI_Iallgather(in_place ? MPI_IN_PLACE : part.bytes, count_of(part), type_of(part.dtype), whole.bytes,
                   count_of(part), type_of(part.dtype), members_, request.data());
    wait_for(request);
  }

  void run_reduce_scatter(const In& whole, const Out& part) override {
    // MPI's own in-place form puts the result at the start of the buffer, not in this rank's part.
    std::vector<std::byte> sum(part.byte_count());
    std::vector<MPI_Request> request(1);
    MPI_Ireduce_scatter_block(whole.bytes, sum.data(), count_of(whole) / size(), type_of(part.dtype), MPI_SUM, members_,
                              request.data());
    wait_for(request);
    std::ranges::copy(sum, part.bytes);
  }

  void run_all_reduce(const Out& x, Reduction reduction) override {
    std::vector<MPI_Request> request(1);
    MPI_Iallreduce(MPI_IN_PLACE, x.bytes, count_of(x), type_of(x.dtype),
                   reduction == Reduction::sum ? MPI_SUM : MPI_MAX, members_, request.data());
    wait_for(request);
  }

  void run_exchange(const Sends& sends, const Receives& receives) override {
    std::vector<MPI_Request> requests;
    for (const auto& [x, peer] : receives) {
      MPI_Irecv(x.bytes, count_of(x), type_of(x.dtype), peer, 0, members_, &requests.emplace_back());
    }
    // Synchronous sends, so that a schedule which would hang NCCL hangs here too.
    for (const auto& [x, peer] : sends) {
      MPI_Issend(x.bytes, count_of(x), type_of(x.dtype), peer, 0, members_, &requests.emplace_back());
    }
    wait_for(requests);
  }

  MPI_Comm members_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(MPI_Comm members, int rank, int size, Stream stream) {
  return std::make_unique<MpiCommunicator>(members, rank, size, stream);
}

}  // namespace quern::dist

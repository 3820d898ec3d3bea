#pragma once

#include <memory>
#include <string>
#include <vector>

#include <mpi.h>

#include <quern/dist/comm/channel.h>
#include <quern/dist/comm/communicator.h>

namespace quern::dist {

/// Waits without spinning, since ranks may outnumber cores.
void wait_for(std::vector<MPI_Request>& requests);
/// Every member's bytes, by rank.
std::vector<std::string> share_among(MPI_Comm members, const std::string& bytes);

/// These three take over `members`.
std::unique_ptr<Channel> make_mpi_channel(std::string_view name, MPI_Comm members);
std::unique_ptr<Communicator> make_mpi_communicator(MPI_Comm members, int rank, int size, Stream stream);
std::unique_ptr<Communicator> make_nccl_communicator(MPI_Comm members, int rank, int size, Stream stream);
/// Call it on all ranks, after choosing the GPU and before the first NCCL communicator.
void configure_nccl(int rank, bool one_host);

}  // namespace quern::dist

#include <quern/core/launch.h>
#include <quern/dist/comm/library_communicator.h>

namespace quern::dist {

void LibraryCommunicator::launch_all_gather(const Tensor& part, const Tensor& whole) {
  Launch launch("all_gather");
  const auto work = [this, from = launch.read(part), to = launch.write(whole)] { run_all_gather(from, to); };
  launch.submit(trail_.marked("all_gather", work));
}

void LibraryCommunicator::launch_reduce_scatter(const Tensor& whole, const Tensor& part) {
  Launch launch("reduce_scatter");
  const auto work = [this, from = launch.read(whole), to = launch.write(part)] { run_reduce_scatter(from, to); };
  launch.submit(trail_.marked("reduce_scatter", work));
}

void LibraryCommunicator::launch_all_reduce(const Tensor& x, Reduction reduction) {
  Launch launch("all_reduce");
  const auto work = [this, view = launch.write(x), reduction] { run_all_reduce(view, reduction); };
  launch.submit(trail_.marked("all_reduce", work));
}

void LibraryCommunicator::launch_exchange(const char* name, const std::vector<Message>& sends,
                                          const std::vector<Message>& receives) {
  Launch launch(name);
  Sends from;
  Receives to;
  for (const auto& [tensor, peer] : sends) from.emplace_back(launch.read(tensor), peer);
  for (const auto& [tensor, peer] : receives) to.emplace_back(launch.write(tensor), peer);
  launch.submit(trail_.marked(name, [this, from, to] { run_exchange(from, to); }));
}

}  // namespace quern::dist

#include <algorithm>
#include <string_view>
#include <thread>

#include <sched.h>
#include <unistd.h>

#include <quern/core/error.h>
#include <quern/core/process.h>
#include <quern/dist/launcher.h>

namespace quern::dist {

bool has_launcher() {
  const auto is_set = [](const char* name) { return !environment_variable(name).empty(); };
  if (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK")) return true;
  if (const std::string_view tasks = environment_variable("SLURM_STEP_NUM_TASKS"); !tasks.empty() && tasks != "1")
    reject("srun started {} tasks that cannot find each other: add --mpi=pmix", tasks);
  return false;
}

void leave_default_binding() {
  const std::string_view ranks = environment_variable("OMPI_COMM_WORLD_SIZE");
  const bool on_one_core = (ranks == "1" || ranks == "2") && usable_cores() <= 2;  // it may have two threads
  if (!on_one_core || !environment_variable("OMPI_MCA_hwloc_base_binding_policy").empty()) return;
  cpu_set_t launchers{};
  if (sched_getaffinity(getppid(), sizeof launchers, &launchers) == 0)
    sched_setaffinity(0, sizeof launchers, &launchers);
}

int share_of_cores(int ranks_on_host) {
  const int even_share = static_cast<int>(std::thread::hardware_concurrency()) / ranks_on_host;
  return std::clamp(even_share, 1, usable_cores());
}

}  // namespace quern::dist

#include <algorithm>
#include <array>
#include <string_view>

#include <sched.h>
#include <unistd.h>

#include <quern/core/error.h>
#include <quern/core/process.h>
#include <quern/dist/launcher.h>

namespace quern::dist {
namespace {

bool is_set(const char* name) { return !environment_variable(name).empty(); }

}  // namespace

bool has_launcher() {
  if (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK")) return true;
  if (const std::string_view tasks = environment_variable("SLURM_STEP_NUM_TASKS"); !tasks.empty() && tasks != "1")
    reject("srun started {} tasks that cannot find each other: add --mpi=pmix", tasks);
  return false;
}

void leave_default_binding() {
  const std::string_view ranks = environment_variable("OMPI_COMM_WORLD_SIZE");
  const bool on_one_core = (ranks == "1" || ranks == "2") && usable_cores() <= 2;  // it may have two threads
  constexpr std::array wishes{"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
                              "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_orte_rankfile"};
  const std::string_view mapping = environment_variable("OMPI_MCA_rmaps_base_mapping_policy");
  const bool maps_to_cores = !mapping.empty() && mapping != "node" && mapping != "slot";
  if (!on_one_core || maps_to_cores || std::ranges::any_of(wishes, is_set)) return;
  const cpu_set_t launchers = allowed_cores(getppid());
  sched_setaffinity(0, sizeof launchers, &launchers);
}

}  // namespace quern::dist

#include <cstdlib>
#include <string_view>

#include <quern/core/error.h>
#include <quern/dist/launcher.h>

namespace quern::dist {

bool has_launcher() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  if (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK")) return true;
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  if (tasks != nullptr && std::string_view(tasks) != "1") {
    reject("srun started {} tasks that cannot find each other: add --mpi=pmix", tasks);
  }
  return false;
}

}  // namespace quern::dist

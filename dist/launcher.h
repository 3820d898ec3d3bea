#pragma once

namespace quern::dist {

/// Whether mpirun or srun started this process as a rank of a job.
bool has_launcher();

/// Open MPI confines each rank of a job of one or two to a single core, where the threads that load, save and
/// communicate would take turns with the step. Unless that was asked for, this thread takes its launcher's cores.
void leave_default_binding();
}  // namespace quern::dist

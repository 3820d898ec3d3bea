dist_sources = files(
  'checkpoint/folder.cpp',
  'checkpoint/index.cpp',
  'checkpoint/load.cpp',
  'checkpoint/save.cpp',
  'checkpoint/snapshot.cpp',
  'collectives.cpp',
  'comm/agreement.cpp',
  'comm/channel.cpp',
  'comm/communicator.cpp',
  'comm/library_communicator.cpp',
  'comm/modelled_communicator.cpp',
  'comm/modelled_transport.cpp',
  'comm/mpi_channel.cpp',
  'comm/mpi_communicator.cpp',
  'comm/mpi_transport.cpp',
  'comm/mpi_waits.cpp',
  'comm/trail.cpp',
  'comm/transport.cpp',
  'expert_parallel.cpp',
  'fsdp.cpp',
  'fsdp/bucket.cpp',
  'fsdp/call_order.cpp',
  'fsdp/plan.cpp',
  'fsdp/units.cpp',
  'graph_policy.cpp',
  'interleave.cpp',
  'launcher.cpp',
  'mesh.cpp',
  'pipeline/executor.cpp',
  'pipeline/partition.cpp',
  'pipeline/schedule.cpp',
  'pipeline/simulator.cpp',
  'step.cpp',
  'watchdog.cpp',
  'world.cpp',
)
dist_libraries = [dependency('ompi-c', include_type: 'system'), dependency('libxxhash'), json_dep]
if with_cuda
  dist_sources += files('comm/nccl_communicator.cpp')
  dist_libraries += [cuda_dep, cpp.find_library('nccl', dirs: cuda_lib_folder)]
endif

dist_lib = library(
  'quern-dist',
  dist_sources,
  cpp_args: '-DOMPI_SKIP_MPICXX',
  dependencies: [nn_dep, dist_libraries],
  install: true,
  implicit_include_directories: false,
)
dist_dep = declare_dependency(link_with: dist_lib, dependencies: nn_dep)

cpu_kernel_deps = [dependency('eigen3', include_type: 'system'), dependency('openmp')]
cpu_backend = static_library(
  'quern-cpu',
  files('backend.cpp', 'worker.cpp'),
  dependencies: [base_dep] + cpu_kernel_deps,
  cpp_args: ['-march=' + get_option('cpu_arch')],
  override_options: ['optimization=3'],
  implicit_include_directories: false,
)
cpu_backend_dep = declare_dependency(link_whole: cpu_backend, dependencies: cpu_kernel_deps)

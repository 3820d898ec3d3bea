core_sources = files(
  'device.cpp',
  'graph.cpp',
  'kernels/attention.cpp',
  'launch.cpp',
  'profiler_range.cpp',
  'raw.cpp',
  'runtime/allocator.cpp',
  'runtime/counting.cpp',
  'runtime/history.cpp',
  'runtime/holds.cpp',
  'runtime/runtime.cpp',
  'shape.cpp',
  'storage.cpp',
  'stream.cpp',
  'tensor.cpp',
  'trace.cpp',
)
json_dep = dependency('nlohmann_json', include_type: 'system')
base_dep = declare_dependency(include_directories: quern_includes, dependencies: [dependency('fmt'), dependency('threads')])

subdir('cpu')
backends = [cpu_backend_dep]
if with_cuda
  subdir('cuda')
  backends += cuda_backend_dep
endif
subdir('io')

core_lib = library(
  'quern-core',
  core_sources + io_sources,
  dependencies: [base_dep, json_dep] + backends,
  install: true,
  implicit_include_directories: false,
  link_language: 'cpp',
)
core_dep = declare_dependency(link_with: core_lib, dependencies: base_dep)

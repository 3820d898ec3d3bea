cuda_dep = dependency('cuda', modules: ['cudart', 'cublasLt'], include_type: 'system')
cuda_backend = static_library(
  'quern-cuda',
  files('backend.cpp', 'stall.cu'),
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
)
cuda_backend_dep = declare_dependency(link_whole: cuda_backend, dependencies: cuda_dep)

# Nothing here may link libcuda, or the binary would not start on a machine with no driver.
cuda_dep = dependency('cuda', modules: ['cudart'], include_type: 'system')
cuda_libraries_dep = dependency('cuda', modules: ['cudart', 'cublasLt', 'nvrtc'], include_type: 'system')
# cuDNN is installed either with the system's libraries or inside the toolkit.
cuda_root = import('fs').parent(import('fs').parent(find_program('nvcc', '/usr/local/cuda/bin/nvcc').full_path()))
cudnn_dep = cpp.find_library('cudnn', dirs: cuda_root / 'lib64')

# fmt 9 turns constexpr off under nvcc, and then fails to compile as C++20.
nvcc_args = ['--expt-relaxed-constexpr', '-DFMT_USE_CONSTEXPR=1']
if get_option('werror')
  nvcc_args += '-Werror=all-warnings'
endif
# These arguments are for the kernels that run only on Hopper. Without NDEBUG, ptxas serialises their wgmma instructions.
hopper_args = nvcc_args + ['-gencode=arch=compute_90a,code=sm_90a', '-DNDEBUG']
cutlass_include = get_option('cutlass') == '' ? [] : ['-isystem=' + get_option('cutlass')]
foreach arch : get_option('gpu_archs')
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
endforeach

# The frontend's headers compile in half the time this way, and none of their code is hot.
cudnn_frontend_args = ['-DCUDNN_FRONTEND_SKIP_JSON_LIB']
if get_option('cudnn_frontend') != ''
  cudnn_frontend_args += '-isystem' + get_option('cudnn_frontend')
endif
cuda_attention = static_library(
  'quern-cuda-attention',
  'attention.cpp',
  cpp_args: cudnn_frontend_args,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: ['optimization=1'],
)

cuda_cutlass = static_library(
  'quern-cuda-cutlass',
  files('products/hopper_groups.cu', 'products/hopper_units.cu'),
  cuda_args: hopper_args + cutlass_include,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: ['cuda_std=c++20'],
)

cuda_ampere = static_library(
  'quern-cuda-ampere',
  'products/ampere.cu',
  cuda_args: nvcc_args + cutlass_include,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: ['cuda_std=c++20'],
)

cuda_backend = static_library(
  'quern-cuda',
  files(
    'backend.cpp',
    'documents.cu',
    'elementwise.cu',
    'gemm.cpp',
    'index.cu',
    'matmul.cpp',
    'norm.cu',
    'optimizer.cu',
    'products/groups.cu',
    'products/hopper_plan.cpp',
    'products/products.cpp',
    'products/quantize.cu',
    'products/units.cu',
    'random.cu',
    'reduce.cu',
    'rope.cu',
    'routed_rows.cu',
    'routing.cu',
    'short_documents.cu',
    'softmax.cu',
    'stall.cu',
    'unary.cu',
  ),
  cuda_args: nvcc_args,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: ['cuda_std=c++20'],
)
cuda_backend_dep = declare_dependency(
  link_whole: [cuda_backend, cuda_attention, cuda_cutlass, cuda_ampere],
  dependencies: [cuda_libraries_dep, cudnn_dep],
)

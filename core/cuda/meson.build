# Nothing here may link libcuda, or the binary would not start on a machine with no driver.
cuda_dep = dependency('cuda', modules: ['cudart'], include_type: 'system')
cuda_libraries_dep = dependency('cuda', modules: ['cudart', 'cublasLt', 'nvrtc'], include_type: 'system')
# cuDNN is installed either with the system's libraries or inside the toolkit.
cuda_root = import('fs').parent(import('fs').parent(find_program('nvcc', '/usr/local/cuda/bin/nvcc').full_path()))
cuda_lib_folder = cuda_root / 'lib64'
cudnn_dep = cpp.find_library('cudnn', dirs: cuda_lib_folder)

# These two are headers alone. scripts/setup puts them in .venv.
packages = run_command('sh', '-c', 'echo "$0"/.venv/lib/python*/site-packages', meson.project_source_root(), check: true)
header_folders = {}
foreach name, where : {
  'cudnn_frontend': ['include', 'cudnn_frontend.h'],
  'cutlass': ['cutlass_library/source/include', 'cutlass/cutlass.h'],
}
  folder = get_option(name) == '' ? packages.stdout().strip() / where[0] : get_option(name)
  if not import('fs').exists(folder / where[1])
    error('@0@ is not in @1@. Run @2@, or set the option @3@, or set cuda=disabled.'.format(
      where[1], folder, meson.project_source_root() / 'scripts/setup', name))
  endif
  header_folders += {name: folder}
endforeach

# The newest that nvcc 12.5 to 13.0 have.
cuda_std = ['cuda_std=c++20']
# fmt 9 turns constexpr off under nvcc, and then fails to compile as C++20.
fmt_under_nvcc = '-DFMT_USE_CONSTEXPR=1'
nvcc_args = ['--expt-relaxed-constexpr', fmt_under_nvcc]
if get_option('werror')
  nvcc_args += '-Werror=all-warnings'
endif
# These arguments are for the kernels that run only on Hopper. Without NDEBUG, ptxas serialises their wgmma instructions.
hopper_args = nvcc_args + ['-gencode=arch=compute_90a,code=sm_90a', '-DNDEBUG']
cutlass_include = '-isystem=' + header_folders['cutlass']
foreach arch : get_option('gpu_archs')
  if arch.version_compare('<80')
    error(f'gpu_archs has @arch@, but the kernels need a compute capability of 80 or more.')
  endif
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
endforeach

# The frontend's headers compile in half the time this way, and none of their code is hot.
cuda_attention = static_library(
  'quern-cuda-attention',
  'attention/cudnn.cpp',
  cpp_args: ['-DCUDNN_FRONTEND_SKIP_JSON_LIB', '-isystem' + header_folders['cudnn_frontend']],
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: ['optimization=1'],
)

cuda_cutlass = static_library(
  'quern-cuda-cutlass',
  files('attention/hopper.cu', 'products/hopper_groups.cu', 'products/hopper_head.cu', 'products/hopper_units.cu'),
  cuda_args: hopper_args + cutlass_include,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: cuda_std,
)

cuda_ampere = static_library(
  'quern-cuda-ampere',
  'products/ampere.cu',
  cuda_args: nvcc_args + cutlass_include,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: cuda_std,
)

cuda_backend = static_library(
  'quern-cuda',
  files(
    'attention/documents.cu',
    'attention/short_documents.cu',
    'backend.cpp',
    'elementwise.cu',
    'gemm.cpp',
    'host_memory.cpp',
    'index.cu',
    'matmul.cpp',
    'norm.cu',
    'optimizer.cu',
    'products/groups.cu',
    'products/hopper_plan.cpp',
    'products/norm_to_fp8.cu',
    'products/products.cpp',
    'products/quantize.cu',
    'products/units.cu',
    'random.cu',
    'reduce.cu',
    'rope.cu',
    'routed_rows.cu',
    'routing.cu',
    'softmax.cu',
    'stall.cu',
    'tensor_map.cpp',
    'unary.cu',
  ),
  cuda_args: nvcc_args,
  dependencies: [base_dep, cuda_dep],
  implicit_include_directories: false,
  override_options: cuda_std,
)
cuda_backend_dep = declare_dependency(
  link_whole: [cuda_backend, cuda_attention, cuda_cutlass, cuda_ampere],
  dependencies: [cuda_libraries_dep, cudnn_dep],
)

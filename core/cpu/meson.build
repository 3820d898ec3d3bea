cpu_kernel_deps = [dependency('eigen3', include_type: 'system'), dependency('openmp')]
cpu_backend = static_library(
  'quern-cpu',
  files(
    'attention.cpp',
    'backend.cpp',
    'elementwise.cpp',
    'floats.cpp',
    'fp8.cpp',
    'gemm.cpp',
    'index.cpp',
    'matmul.cpp',
    'norm.cpp',
    'optimizer.cpp',
    'parallel.cpp',
    'products.cpp',
    'random.cpp',
    'reduce.cpp',
    'rope.cpp',
    'routed_rows.cpp',
    'routing.cpp',
    'softmax.cpp',
    'strided.cpp',
    'worker.cpp',
  ),
  dependencies: [base_dep] + cpu_kernel_deps,
  cpp_args: [
    '-march=' + get_option('cpu_arch'),
    '-mtune=generic', # tuned for Zen, GCC 12 makes Eigen's GEMM a third slower
    '-fno-math-errno', # these two let loops with roots and comparisons vectorise
    '-fno-trapping-math',
    '-ffp-contract=off', # a loop's vector body and its scalar ends round alike
  ] + cpp.get_supported_arguments('-mprefer-vector-width=512'),
  override_options: ['optimization=3'],
  implicit_include_directories: false,
)
cpu_backend_dep = declare_dependency(link_whole: cpu_backend, dependencies: cpu_kernel_deps)

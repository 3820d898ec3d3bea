core_tests = executable(
  'core_tests',
  files(
    'graph_test.cpp',
    'grouped_products_test.cpp',
    'kernel_cases.cpp',
    'kernel_values_test.cpp',
    'kernels_test.cpp',
    'safetensors_test.cpp',
    'streams_test.cpp',
    'tensor_test.cpp',
  ),
  dependencies: [core_dep, support_dep],
  kwargs: executable_options,
)
test('core', core_tests, suite: 'core', workdir: meson.project_source_root(), timeout: 600)

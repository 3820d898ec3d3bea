autograd_tests = executable(
  'autograd_tests',
  files(
    'documents_test.cpp',
    'experts_test.cpp',
    'fp8_test.cpp',
    'fused_test.cpp',
    'large_test.cpp',
    'misuse_test.cpp',
    'op_case.cpp',
    'op_edges_test.cpp',
    'ops_test.cpp',
    'routing_test.cpp',
    'tape_test.cpp',
  ),
  dependencies: [autograd_dep, support_dep],
  kwargs: executable_options,
)
test('autograd', autograd_tests, suite: 'autograd', workdir: meson.project_source_root(), timeout: 600)

schedule_tests = executable('schedule_tests', 'schedule_test.cpp', dependencies: [dist_dep, support_dep], kwargs: executable_options)
test('schedules', schedule_tests, suite: 'dist', timeout: 600)

dist_tests = executable(
  'dist_tests',
  files(
    'checkpoint_test.cpp',
    'communicator_test.cpp',
    'documents_test.cpp',
    'experts_test.cpp',
    'fp8_test.cpp',
    'fsdp_test.cpp',
    'graphs_test.cpp',
    'layouts_test.cpp',
    'lora_test.cpp',
    'misuse_test.cpp',
    'models.cpp',
    'pipeline_test.cpp',
    'rig.cpp',
    'sharded_hooks_test.cpp',
    'step_test.cpp',
    'straying_test.cpp',
  ),
  dependencies: [dist_dep, support_dep],
  kwargs: executable_options,
)

mpirun = find_program('mpirun')
foreach ranks, filter : {'2': '-Layouts.*', '3': '-Layouts.*', '4': '-Layouts.*', '8': 'Layouts.*'}
  test(
    f'@ranks@ ranks',
    mpirun,
    args: ['--oversubscribe', '--allow-run-as-root', '-np', ranks, dist_tests, '--gtest_filter=' + filter],
    env: {'GTEST_COLOR': 'no'},  # mpirun gives each rank a terminal
    suite: 'dist',
    is_parallel: false,
    timeout: 600,
  )
endforeach
test('straying', find_program('straying'), args: dist_tests, suite: 'dist', is_parallel: false, timeout: 600)

trainers_tests = executable(
  'trainers_tests',
  files(
    'cache_test.cpp',
    'combinations_test.cpp',
    'config_test.cpp',
    'data_test.cpp',
    'metrics_test.cpp',
    'model_config_test.cpp',
    'records_test.cpp',
    'report_test.cpp',
    'token_files_test.cpp',
  ),
  dependencies: [trainers_dep, support_dep, json_dep],
  kwargs: executable_options,
)
test('trainers', trainers_tests, suite: 'trainers', workdir: meson.project_source_root(), timeout: 600)

train_tests = executable(
  'train_tests',
  files(
    'data_commands_test.cpp',
    'generate_test.cpp',
    'lora_test.cpp',
    'faults_test.cpp',
    'own_model_test.cpp',
    'plan_test.cpp',
    'resume_test.cpp',
    'run_train.cpp',
    'train_test.cpp',
    'watching_test.cpp',
  ),
  dependencies: [core_dep, support_dep, json_dep],
  kwargs: executable_options,
)
test(
  'train',
  train_tests,
  depends: [train, examples['own_model']],
  suite: 'trainers',
  workdir: meson.project_source_root(),
  is_parallel: false,
  timeout: 600,
)

tokenizer_tests = executable(
  'tokenizer_tests',
  files('chat_test.cpp', 'tokenizer_test.cpp'),
  dependencies: [tokenizer_dep, support_dep, json_dep],
  kwargs: executable_options,
)
test('tokenizer', tokenizer_tests, suite: 'trainers', workdir: meson.project_source_root(), timeout: 600)

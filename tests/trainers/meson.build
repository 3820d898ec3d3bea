trainers_tests = executable(
  'trainers_tests',
  files(
    'config/combinations_test.cpp',
    'config/config_test.cpp',
    'config/model_config_test.cpp',
    'config/registry_test.cpp',
    'data/cache_test.cpp',
    'data/data_test.cpp',
    'data/records_test.cpp',
    'data/token_files_test.cpp',
    'loop_test.cpp',
    'metrics/metrics_test.cpp',
    'metrics/report_test.cpp',
    'trainer_test.cpp',
  ),
  dependencies: [trainers_dep, support_dep, json_dep],
  kwargs: executable_options,
)
test('trainers', trainers_tests, suite: 'trainers', workdir: meson.project_source_root(), timeout: 600)

train_tests = executable(
  'train_tests',
  files(
    'commands/data_commands_test.cpp',
    'commands/faults_test.cpp',
    'commands/generate_test.cpp',
    'commands/lora_test.cpp',
    'commands/own_model_test.cpp',
    'commands/plan_test.cpp',
    'commands/resume_test.cpp',
    'commands/run_train.cpp',
    'commands/train_test.cpp',
    'commands/watching_test.cpp',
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
  files('tokenizer/chat_test.cpp', 'tokenizer/tokenizer_test.cpp'),
  dependencies: [tokenizer_dep, support_dep, json_dep],
  kwargs: executable_options,
)
test('tokenizer', tokenizer_tests, suite: 'trainers', workdir: meson.project_source_root(), timeout: 600)

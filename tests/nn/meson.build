nn_tests = executable(
  'nn_tests',
  files(
    'documents_test.cpp',
    'generate_test.cpp',
    'hf_config_test.cpp',
    'hf_weights_test.cpp',
    'hooks_test.cpp',
    'lora_test.cpp',
    'misuse_test.cpp',
    'module_test.cpp',
    'moe_test.cpp',
    'optimizer_test.cpp',
    'transformers_test.cpp',
  ),
  dependencies: [nn_dep, json_dep, support_dep],
  kwargs: executable_options,
)
test('nn', nn_tests, suite: 'nn', workdir: meson.project_source_root(), timeout: 600)

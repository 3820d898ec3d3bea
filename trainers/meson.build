subdir('checkpoints')
subdir('commands')
subdir('tokenizer')
subdir('config')
subdir('data')
subdir('metrics')
subdir('plan')
subdir('report')

cpp.has_header('CLI/CLI.hpp', required: true)
cpp.has_header('protozero/pbf_builder.hpp', required: true)

trainers_lib = library(
  'quern-trainers',
  [checkpoints_sources, command_sources, config_sources, data_sources, metrics_sources, plan_sources, report_sources],
  files(
    'assembly.cpp',
    'command_line.cpp',
    'failure.cpp',
    'interruptions.cpp',
    'loop.cpp',
    'out_of_memory.cpp',
    'run_folder.cpp',
    'sample.cpp',
    'text_model.cpp',
    'trainer.cpp',
  ),
  dependencies: [
    dist_dep,
    json_dep,
    tokenizer_dep,
    dependency('libisal'),
    dependency('libxxhash'),
    dependency('yaml-cpp', include_type: 'system'),
  ],
  install: true,
  implicit_include_directories: false,
)
trainers_dep = declare_dependency(link_with: trainers_lib, dependencies: [dist_dep, tokenizer_dep])
train_main = files('main.cpp')

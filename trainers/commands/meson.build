command_sources = files(
  'eval.cpp',
  'inspect.cpp',
  'prepare.cpp',
  'report.cpp',
  'train.cpp',
)

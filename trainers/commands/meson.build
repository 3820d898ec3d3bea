command_sources = files(
  'eval.cpp',
  'export.cpp',
  'inspect.cpp',
  'prepare.cpp',
  'report.cpp',
  'train.cpp',
)

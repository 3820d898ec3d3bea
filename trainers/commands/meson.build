command_sources = files(
  'eval.cpp',
  'export.cpp',
  'generate.cpp',
  'inspect.cpp',
  'plan.cpp',
  'prepare.cpp',
  'report.cpp',
  'train.cpp',
)

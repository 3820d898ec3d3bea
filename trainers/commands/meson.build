command_sources = files(
  'eval.cpp',
  'report.cpp',
  'train.cpp',
)

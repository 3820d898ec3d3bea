command_sources = files(
  'eval.cpp',
  'train.cpp',
)

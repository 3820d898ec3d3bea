config_sources = files(
  'combinations.cpp',
  'describe.cpp',
  'given.cpp',
  'keys.cpp',
  'load.cpp',
  'model.cpp',
  'registry.cpp',
  'suggest.cpp',
  'value.cpp',
  'yaml.cpp',
)

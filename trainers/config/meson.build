config_sources = files(
  'combinations.cpp',
  'describe.cpp',
  'given.cpp',
  'inline_keys.cpp',
  'keys.cpp',
  'load.cpp',
  'model.cpp',
  'registry.cpp',
  'suggest.cpp',
  'value.cpp',
  'yaml.cpp',
)

metrics_sources = files(
  'metrics.cpp',
  'pool.cpp',
  'progress.cpp',
  'reporter.cpp',
  'summary.cpp',
  'tensorboard.cpp',
  'timeline.cpp',
)

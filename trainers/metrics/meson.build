metrics_sources = files('metrics.cpp', 'progress.cpp', 'reporter.cpp', 'summary.cpp', 'tensorboard.cpp', 'timeline.cpp')

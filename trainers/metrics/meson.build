metrics_sources = files('metrics.cpp', 'progress.cpp', 'reporter.cpp', 'summary.cpp', 'timeline.cpp')

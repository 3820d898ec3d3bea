plan_sources = files('plan.cpp', 'traffic.cpp')

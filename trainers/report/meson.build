report_page = import('fs').read('assets/page.html')
foreach name : ['style.css', 'format.js', 'chart.js', 'page.js']
  report_page = report_page.replace('{{' + name + '}}', import('fs').read('assets' / name))
endforeach

report_sources = files('curve.cpp', 'page.cpp', 'run_log.cpp') + [
  configure_file(input: 'assets.cpp.in', output: 'assets.cpp', configuration: {'PAGE': report_page}),
]

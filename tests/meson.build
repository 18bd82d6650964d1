subdir('driver')
subdir('native')

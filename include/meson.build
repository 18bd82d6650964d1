# The headers, and the files by which build systems find them. All of it goes inside the package.
public_headers = include_directories('.')
package = python.get_install_dir() / 'devbuf'

install_data('devbuf/devbuf.h', 'devbuf/devbuf.hpp', install_dir: package / 'include/devbuf')
install_data('devbuf-config.cmake', install_dir: package / 'share/cmake/devbuf')

foreach template, folder : {
  'devbuf.pc.in': 'share/pkgconfig',
  'devbuf-config-version.cmake.in': 'share/cmake/devbuf',
}
  configure_file(
    input: template,
    output: '@BASENAME@',
    configuration: {'version': meson.project_version()},
    install_dir: package / folder,
  )
endforeach

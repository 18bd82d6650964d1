# Gives devbuf::devbuf, which has headers and nothing to link.
if(NOT TARGET devbuf::devbuf)
  get_filename_component(devbuf_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../../include" ABSOLUTE)
  add_library(devbuf::devbuf INTERFACE IMPORTED)
  set_target_properties(devbuf::devbuf PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${devbuf_INCLUDE_DIR}")
endif()

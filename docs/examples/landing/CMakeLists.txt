cmake_minimum_required(VERSION 3.18)
project(landing LANGUAGES CXX)

find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m devbuf --cmake-dir
                OUTPUT_VARIABLE devbuf_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(devbuf 0.1 CONFIG REQUIRED)

nanobind_add_module(landing landing.cpp)
target_compile_features(landing PRIVATE cxx_std_20)
target_link_libraries(landing PRIVATE devbuf::devbuf)
install(TARGETS landing LIBRARY DESTINATION .)

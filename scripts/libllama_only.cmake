# llama-cpp-python forces llama.cpp's library for command-line tools on, though it never loads that library. The
# Makefile includes this file in llama.cpp's project, where a plain variable hides the forced setting.
set(LLAMA_BUILD_COMMON OFF)

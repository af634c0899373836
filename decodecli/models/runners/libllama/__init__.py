"""The runner on libllama, the library of llama.cpp, through the low-level API of llama-cpp-python."""

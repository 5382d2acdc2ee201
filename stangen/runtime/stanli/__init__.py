"""The embedded runtime: stanli runs a Stan program without a C++ build."""

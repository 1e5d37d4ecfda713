"""From CUDA source to a launch: the compiler and its cache, parameter structs, and the driver."""

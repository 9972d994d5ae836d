"""The GPU, through CuPy. Nothing here is imported until a GPU is asked for."""

"""Runs a program's forward and backward pass on the CPU from a plan, in memory that is laid out once.

tracing.py runs the operators' own definitions on placeholders, which gives a list of instructions on arrays.
fusion.py joins element-wise ones, memory.py gives each buffer its place, and binding.py makes the calls.
Every array has the strides that it has in eager mode, so sums and products give the same bits.
"""

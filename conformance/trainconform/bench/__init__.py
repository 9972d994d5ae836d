"""`trainconform bench`: what saves, restarts, loading and the loop cost on a backend. See docs/bench.md.

The backend runs in a child of the harness, which times itself and halts at each report (`timed`). This
process lets it go on (`job`), watches its memory and its folder, and takes the floors while it is halted.
"""

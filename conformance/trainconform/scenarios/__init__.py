"""What clauses are built from: datasets, drivers, faults, and checks of what adapters return."""

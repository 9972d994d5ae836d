"""A conformance suite for ML training runtimes."""

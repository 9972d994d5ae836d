"""Reads results and checkpoints as named values, and compares them. No code in a file is run.

Every byte is read as a value, known to carry none, or compared as a byte. A value that differs is passed over
only on evidence, and is then listed.
"""

from trainconform.audit.values.comparing import Comparer
from trainconform.audit.values.comparison import Comparison, Difference, File, Produced

__all__ = ["Comparer", "Comparison", "Difference", "File", "Produced"]

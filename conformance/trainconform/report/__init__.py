"""Results, and the forms in which they are shown and stored."""

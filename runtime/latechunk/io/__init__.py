"""Find, open and decode input files."""

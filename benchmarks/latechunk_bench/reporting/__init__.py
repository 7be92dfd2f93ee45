"""Render tables and plots in a terminal or as HTML."""

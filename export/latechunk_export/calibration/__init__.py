"""Run the model one layer at a time, to quantize it and to measure its error."""

"""GPU kernels for the fused operators. `../operators.py` has each one's reference form.

Row counts are never specialized on, so a new length compiles nothing, and row offsets are int64.
"""

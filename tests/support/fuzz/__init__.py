"""Random calls of the public functions, and what they should give.

`draws` makes a valid `Call`, `spoilers` damages one, `running` runs it on a target, and
`reference` answers it in NumPy.
"""

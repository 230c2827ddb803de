"""The GPU paths of the functions one folder up, which define them. All compute in fp32 and save only their inputs.

No kernel is specialised on the number of tokens, so a new pack never compiles anything.
"""

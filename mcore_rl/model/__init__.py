"""The modules that Megatron's HybridModel lacks without Transformer Engine, under Transformer Engine's names.

Hidden states are [T, 1, hidden]: the tokens of a micro-batch in one row. CP, and then sequence parallelism,
give each rank a consecutive share of them. Shapes otherwise follow the legend in `kernels`.
"""

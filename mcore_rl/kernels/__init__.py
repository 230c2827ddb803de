"""One function per operation: a plain torch reference, and the GPU path that bf16 tensors take.

Shapes: T tokens, H heads, D channels of a head, C channels, V vocabulary rows, E experts.
"""

"""Speculative decoding with the MTP head, at a depth that follows the batch and the measured acceptance."""

"""GEMMs that also do the step after them, so that their result is not read back for it.

They are QuACK's, in the CuTe language, and are compiled for any number of tokens at once.
"""

"""Model families, and their weights in Hugging Face's and Megatron's formats.

Inside the project a tensor goes by its *plain* name: Hugging Face's text-only name, with experts one by one.
`naming.py` finds plain names among those that a checkpoint stores.
"""

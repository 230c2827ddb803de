"""From files to samples: readers, chats, the renderer, the cache and the packer. Nothing here imports torch."""

"""Starting ranks, Ray and placement, and the typed handles through which remote objects are called."""

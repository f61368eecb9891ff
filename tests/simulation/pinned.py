PINNED = {}

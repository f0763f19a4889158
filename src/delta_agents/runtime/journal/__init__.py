"""Journal entries and the projection that is folded from them."""

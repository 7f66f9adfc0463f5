"""Flash attention, recognized in ordinary code."""

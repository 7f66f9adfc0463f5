"""HLO text, in any of the styles that XLA dumps."""

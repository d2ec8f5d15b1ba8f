"""Ragged operators on the CPU. Components are cut into pieces, which a table lists for one launch."""

"""The commands, and what they are made of. The runtime imports none of this."""

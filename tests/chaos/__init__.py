"""Faults planted at random moments in a mixed workload: `scripts/chaos`."""

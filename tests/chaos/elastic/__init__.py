"""Faults and joins in jobs that go on without the ranks they lose: `scripts/chaos --elastic`."""

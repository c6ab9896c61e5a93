"""What every backend must do. To add one, see `tests/support/backends.py`."""

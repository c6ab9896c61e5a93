"""Carrying errors from the ranks to the test."""

import pytest

import mixcomm


def error_of(comm, function, *args):
    """Run on a rank: the CommError that `function(comm, *args)` must raise."""
    with pytest.raises(mixcomm.CommError) as caught:
        function(comm, *args)
    return caught.value


def assert_blame(errors, kind, ranks):
    assert errors
    assert [(type(error), error.ranks) for error in errors] == [(kind, ranks)] * len(errors), errors

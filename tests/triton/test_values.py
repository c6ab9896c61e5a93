"""The kernels' values under Triton's interpreter."""

from tests.triton import checks


@checks.each_check
def test_interpreted(interpreter, check, args):
    interpreter.run(checks.run, check, "cpu", *args)

import json
from pathlib import Path

SAMPLE = Path(__file__).with_name("tuning-v1.json")


def sample_with(folder, **changes):
    """The path of a copy of the sample table with these keys changed."""
    path = folder / "table.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | changes))
    return path


def route(*entries):
    """`route("native", 64, "gloo")`: backends, and the sizes between them."""
    ends = [*entries[1::2], None]
    return [{"up_to_bytes": e, "backend": b} for b, e in zip(entries[::2], ends, strict=True)]

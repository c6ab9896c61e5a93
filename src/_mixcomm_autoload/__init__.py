"""What every `import torch` runs. It stands outside the package, so as not to import that."""

import os


def autoload() -> None:
    if backends := os.environ.get("MIXCOMM_REPLACE"):
        from mixcomm._replace import install

        install(backends)
    if codecs := os.environ.get("MIXCOMM_COMPRESS"):
        from mixcomm._switch_notices import watch

        watch(codecs)

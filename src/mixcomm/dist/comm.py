"""`mixcomm.dist` again, since MCR-DL offers its functions under both names."""

from mixcomm.dist import *  # noqa: F403
from mixcomm.dist import __all__ as __all__

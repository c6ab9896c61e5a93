"""The last import of a fork server. A collection in a child would copy all of torch's pages."""

import gc

gc.freeze()

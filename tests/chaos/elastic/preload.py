"""For the fork server to import, so that no process of a run pays for a first use."""

import tests.chaos.elastic.replay
import tests.chaos.elastic.worker  # noqa: F401
from tests.chaos.elastic.training import Training

_training = Training(0)
_training.optimizer.step()
_training.optimizer.zero_grad()

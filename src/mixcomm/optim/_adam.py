"""1-bit Adam (Tang et al., 2021): Adam until the variance freezes, then a compressed momentum."""

from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim._two_stage import TwoStageOptimizer


class OneBitAdam(TwoStageOptimizer):
    """AdamW for `freeze_step` steps; after that ranks exchange one bit for each weight.

    It averages the gradients over `comm` itself, also if the model is wrapped in DDP.
    """

    _ALGORITHM = "OneBitAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        comm: Communicator | None = None,
        *,
        freeze_step: int = 100_000,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        scaler: GradScaler | None = None,
    ) -> None:
        super().__init__(params, comm, scaler, self._options(locals()))

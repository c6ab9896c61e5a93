"""Both ways to give Trainer an optimizer, its checkpoints, and taking over from its AdamW."""

import pytest
import torch
from common import counts, flat, gradients_are_local, is_equal_on_all_ranks
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from mixcomm.optim import OneBitAdam, OneBitLamb, ZeroOneAdam

STEPS, FREEZE, SAVED_AT = 12, 4, 6


class RequireLocalGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        assert gradients_are_local(model)


def train(folder, kind=None, *, as_instance=False, resume=None, recompute=False, **options):
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(16, (256, 12))]
    arguments = TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=recompute,
        max_steps=STEPS,
        learning_rate=0.01,
        warmup_steps=2,
        save_steps=SAVED_AT,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    given = {"callbacks": [RequireLocalGradients()]} if kind else {}
    if as_instance:
        given["optimizers"] = kind(model.parameters(), lr=0.01, **options), None
    elif kind:
        given["optimizer_cls_and_kwargs"] = kind, {"lr": 0.01} | options
    trainer = Trainer(model, arguments, train_dataset=samples, **given)
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-{SAVED_AT}")
    assert is_equal_on_all_ranks(model.parameters())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    return trainer


def distance(one, other):
    return (flat(one.parameters()) - flat(other.parameters())).norm()


adamw = train("adamw")
halfway = LlamaForCausalLM.from_pretrained(f"adamw/checkpoint-{SAVED_AT}")
switched = train("switched", OneBitAdam, resume="adamw", freeze_step=FREEZE)
assert counts(switched.optimizer) == (STEPS, SAVED_AT)
assert distance(switched.model, adamw.model) < 0.5 * distance(halfway, adamw.model)

# There are no residuals yet at the checkpoint, so rank 0's state is all that there is.
unbroken = train("unbroken", OneBitAdam, freeze_step=SAVED_AT)
with pytest.warns(UserWarning, match="errors were reset"):
    resumed = train("resumed", OneBitAdam, resume="unbroken", freeze_step=SAVED_AT)
assert counts(resumed.optimizer) == (STEPS, SAVED_AT)
assert distance(resumed.model, unbroken.model) == 0

train("lamb", OneBitLamb, as_instance=True, recompute=True, freeze_step=FREEZE)
last = train("0-1", ZeroOneAdam, as_instance=True, var_freeze_step=FREEZE)
last.accelerator.end_training()

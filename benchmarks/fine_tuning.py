"""Fine-tuning distilgpt2 through transformers' Trainer: step times at 1 Gbit/s, and losses.

The text is Python's language reference. Needs transformers and accelerate, and `times` also Open
MPI and root. The runs of `losses` are kept in a file as they finish, and an interrupted command
goes on from there. Delete it after a change to the code.
"""

import argparse
import importlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
from common import (
    Figures,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    positive,
    sent_bytes,
    several_hosts,
    stop_preempting,
    with_variables,
)
from runs import Method, add_run_arguments, check_losses, chosen, kept_run
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard

import mixcomm.dist
from mixcomm.optim import OneBitAdam
from mixcomm.torch import register_compression

transformers: Any = importlib.import_module("transformers")

MODEL = "distilbert/distilgpt2"
RANKS, CONTEXT, VALIDATION_WINDOWS = 2, 128, 32
# DDP rebuilds its buckets after the first step, and OneBitAdam makes buffers after its freeze.
TIMED_FREEZE_STEP, UNTIMED_STEPS = 2, 4
WARM_UP_PER_CENT = 15

# With RDMA cards, `auto` would choose MPI between hosts.
ON_MIXCOMM = "MIXCOMM_REPLACE=gloo MIXCOMM_BACKEND=native"
REPLICATED = {
    "exact": Method("", ON_MIXCOMM),
    "switch-int8": Method("", f"{ON_MIXCOMM} MIXCOMM_COMPRESS=int8", exact="exact"),
    "switch-int4": Method("", f"{ON_MIXCOMM} MIXCOMM_COMPRESS=int4", exact="exact"),
    "1bit-adam": Method("--one-bit", ON_MIXCOMM, exact="exact"),
}
TIMED = {"gloo": Method(), **REPLICATED, "silent": Method("--silent", ON_MIXCOMM)}
TRAINED = REPLICATED | {
    "fsdp": Method("--shard", ON_MIXCOMM),
    "fsdp-int8-int8": Method("--shard --codecs int8 int8", ON_MIXCOMM, exact="fsdp"),
    "fsdp-int4-int8": Method("--shard --codecs int4 int8", ON_MIXCOMM, exact="fsdp"),
}
SPEED_UPS = {"switch-int8": 2, "1bit-adam": 2.5}


def download() -> None:
    """Fill the cache for the ranks, since a test host has no way out."""
    patterns = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    importlib.import_module("huggingface_hub").snapshot_download(MODEL, allow_patterns=patterns)


def read_windows() -> tuple[Tensor, Tensor]:
    """Windows of tokens to train on, and some from the last tenth of the text for validation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    text = import_example("gpt").read_text(None).decode()
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, CONTEXT, CONTEXT)
    training, held_out = windows.tensor_split([len(windows) - len(windows) // 10])
    return training, held_out[
        torch.arange(VALIDATION_WINDOWS) * len(held_out) // VALIDATION_WINDOWS
    ]


def new_trainer(args: argparse.Namespace, folder: str, steps: int, freeze_step: int) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=args.tokens // (RANKS * CONTEXT),
        per_device_eval_batch_size=2,
        seed=args.seed,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True)
    optimizer = None
    if args.one_bit:
        optimizer = OneBitAdam(model.parameters(), arguments.learning_rate, freeze_step=freeze_step)
    if args.shard:
        # Accelerate has no FSDP on a CPU, and transformers has no plan for sharding GPT-2. With
        # this mark, Trainer takes the model as it is, like one that transformers has sharded.
        for module in [*model.transformer.h, model]:
            fully_shard(module)
        model._is_distributed_loading_by_transformers = True
    if args.codecs:
        register_compression(model, args.codecs[0], weights=args.codecs[1])
    training, validation = (
        [{"input_ids": window, "labels": window} for window in part] for part in read_windows()
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=training,
        eval_dataset=validation,
        optimizers=(optimizer, None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def timed_steps(args: argparse.Namespace) -> Figures:
    """The seconds of each step, from one step's end to the next, and the bytes that host 0 sent."""
    stop_preempting()
    mixcomm.dist.mpi_discovery(verbose=False)  # Accelerate wants the variables that torchrun sets.
    marks = []

    class Meter(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if args.silent:
                trainer.model_wrapped.register_comm_hook(None, noop_hook)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append((time.perf_counter(), sent_bytes()))

    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(args, folder, UNTIMED_STEPS + args.timed_steps, TIMED_FREEZE_STEP)
        trainer.add_callback(Meter())
        trainer.train()
    dist.destroy_process_group()
    seconds, sent = (
        [end - start for start, end in itertools.pairwise(column)]
        for column in zip(*marks[UNTIMED_STEPS - 1 :], strict=True)
    )
    return {"seconds": seconds, "bytes": sent}


def times(args: argparse.Namespace) -> Iterator[bool]:
    download()
    names = chosen(TIMED, args.methods and ["gloo", *args.methods])
    seconds: Figures = {name: [] for name in names}
    sent: Figures = {name: [] for name in names}
    with several_hosts(rate="1gbit") as launch:
        for _, name in itertools.product(range(args.rounds), names):
            method = TIMED[name]
            ranks = with_variables(launch, method.variables)
            figures = on_ranks(timed_steps, ranks, *method.flags.split())
            print(f"{name}:", *(f"{each:.2f}" for each in figures["seconds"]), flush=True)
            seconds[name] += figures["seconds"]
            sent[name] += figures["bytes"]
    print(f"{args.tokens} tokens a step in all, on two hosts at 1 Gbit/s")
    print(f"{'':<22}s a step   MB that a host sends   speed-up over Gloo")
    speed_ups = {name: median(seconds["gloo"]) / median(seconds[name]) for name in names}
    for name, speed_up in speed_ups.items():
        step, megabytes = median(seconds[name]), mean(sent[name]) / 1e6
        print(f"  {name:<20}{step:8.2f}{megabytes:23.1f}{speed_up:21.2f}")
    for name in filter(SPEED_UPS.__contains__, names):
        yield check_target(
            f"{name}: speed-up over Gloo", speed_ups[name], "x", ">=", SPEED_UPS[name]
        )


def curve(args: argparse.Namespace) -> Figures:
    freeze_step = max(1, args.steps * WARM_UP_PER_CENT // 100)
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(args, folder, args.steps, freeze_step)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    dist.destroy_process_group()
    return {"step": [args.steps], "loss": [loss]}


def losses(args: argparse.Namespace) -> Iterator[bool]:
    download()
    shape = f"--steps {args.steps} --tokens {args.tokens} --seed {args.seed}"
    curves = {}
    for name in chosen(TRAINED, args.methods):
        flags = f"{TRAINED[name].flags} {shape}".split()
        curves[name] = [kept_run(args.runs, curve, TRAINED[name].variables, *flags)]
    return check_losses(TRAINED, curves)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, [times, losses])
    add = parser.add_argument
    add("--tokens", type=positive, default=256, help="a step, on both ranks in all (default: 256)")
    add("--rounds", type=positive, default=3, help="jobs for each method in `times` (default: 3)")
    add("--timed-steps", type=positive, default=7, help="of each such job (default: 7)")
    add("--steps", type=positive, default=100, help="of each run in `losses` (default: 100)")
    add("--seed", type=int, default=0, help="fixes the batches and the dropout (default: 0)")
    add_run_arguments(parser, TIMED | TRAINED, "fine_tuning.json")
    for flag in ("--one-bit", "--shard", "--silent"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    add("--codecs", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.tokens % (RANKS * CONTEXT):
        parser.error(f"--tokens must be a multiple of {RANKS} windows of {CONTEXT}")
    return args


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(main(parse_arguments(), [timed_steps, curve]))

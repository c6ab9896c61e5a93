"""Trains a tiny Llama with transformers' Trainer, and evaluates it."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

output = sys.argv[1]
set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (74, 12))]
arguments = TrainingArguments(
    output_dir=output,
    use_cpu=True,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    learning_rate=0.01,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=samples[:64], eval_dataset=samples[64:])
trainer.train(resume_from_checkpoint=sys.argv[2] if sys.argv[2:] else None)

history = trainer.state.log_history
losses = [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]
result = {"losses": torch.tensor(losses, dtype=torch.float64), "weights": model.state_dict()}
torch.save(result, f"{output}/rank{arguments.process_index}.pt")
trainer.accelerator.end_training()

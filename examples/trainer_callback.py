"""A callback for `transformers.Trainer`, on a tiny GPT-2. Needs `transformers` and `accelerate`.

torchrun --nproc-per-node 2 examples/trainer_callback.py --steps 20
torchrun --nproc-per-node 2 examples/trainer_callback.py --steps 40    # carries on
"""

import argparse
import inspect
import math
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

import distlog

LENGTH = 32


class DistlogCallback(TrainerCallback, ExportableState):
    """Gives Trainer's logs the keys `train/loss`, `eval/loss` and so on, at Trainer's steps."""

    def __init__(self, log):
        self.log = log

    def state(self):
        """Trainer keeps this in each checkpoint."""
        return {"args": {}, "attributes": {}, "log": self.log.state_dict()}

    def on_train_begin(self, args, state, control, **kwargs):
        self.log.load_state_dict(state.stateful_callbacks[type(self).__name__]["log"])

    def on_step_end(self, args, state, control, **kwargs):
        self.log.step(to=state.global_step)

    def on_log(self, args, state, control, logs, **kwargs):
        prefix = "eval" if any(key.startswith("eval_") for key in logs) else "train"
        numbers = {
            f"{prefix}/{key.removeprefix('eval_')}": value
            for key, value in logs.items()
            if not isinstance(value, str)
        }
        # Trainer has averaged over the ranks already.
        self.log.scalars(numbers, op="last", step=state.global_step)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/trainer")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, LENGTH, LENGTH)]
    torch.manual_seed(0)
    sizes = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes))
    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        learning_rate=3e-3,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=7,
        report_to="none",
        disable_tqdm=True,
        use_cpu=torch.cuda.device_count() < distlog.world_size(),
    )

    with distlog.Logger(args.out, every=5, total_steps=args.steps, config=args) as log:
        log.derive("eval/perplexity", lambda row: math.exp(row["eval/loss"]))
        trainer = Trainer(model, settings, train_dataset=rows[32:], eval_dataset=rows[:32])
        trainer.add_callback(DistlogCallback(log))
        trainer.train(resume_from_checkpoint=any(Path(args.out).glob("checkpoint-*")))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()

"""The job of finetune.py under the Hugging Face Trainer. Also needs accelerate.

toolkit run configs/finetune_trainer.py data=train.jsonl dev_data=dev.parquet
"""

import transformers
from finetune import packed, python_help

from toolkit import params, runs


def train(
    data: str | None = None,
    dev_data: str | None = None,
    model: str = "distilbert/distilgpt2",
    length: int = 256,
    rows: int = 2,
    accumulate: int = 4,
    lr: float = 1e-4,
    steps: int = 100,
    save_every: int = 25,
) -> None:
    run = runs.current()
    if data is None:
        data, dev_data = python_help("train"), python_help("dev")
    arguments = transformers.TrainingArguments(
        output_dir=run.dir / "trainer",
        max_steps=steps,
        gradient_accumulation_steps=accumulate,
        learning_rate=lr,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 10,
        logging_steps=1,
        save_steps=save_every,
        save_total_limit=3,
        eval_strategy="steps" if dev_data else "no",
        eval_steps=save_every,
        prediction_loss_only=True,
        report_to=[],
        seed=run.seed,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        arguments,
        train_dataset=packed(data, model, length, rows),
        eval_dataset=packed(dev_data, model, length, rows, fixed_epoch=1) if dev_data else None,
    )
    run.attach(trainer).train()
    trainer.save_model(run.dir / "model")


def config() -> params.Params:
    return params.of(train)

"""TRL's side of fine_tuning.py, which runs it with a Python that has TRL and PEFT."""

import json
import sys
import time

import datasets
import peft
import torch
import transformers
import trl


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[tuple[float, float]] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append((time.time(), time.process_time()))


def main(job: dict) -> None:
    torch.set_num_threads(job["cores"])
    settings = trl.SFTConfig(
        output_dir=job["folder"],
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
        packing=True,
        max_length=job["length"],
        per_device_train_batch_size=job["batch"],
        gradient_checkpointing=job["recomputes"],
        max_steps=job["steps"],
        learning_rate=job["rate"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = peft.LoraConfig(
        r=job["rank"], lora_alpha=job["rank"], target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with open(job["chats"]) as lines:
        rows = datasets.Dataset.from_list([json.loads(line) for line in lines])
    trainer = trl.SFTTrainer(
        job["model"],
        settings,
        train_dataset=rows,
        peft_config=adapters,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    found = {
        "ends": clock.ends,
        "rows": len(trainer.train_dataset),
        "trainable": trainer.model.get_nb_trainable_parameters()[0],
    }
    with open(job["result"], "w") as file:
        json.dump(found, file)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

"""Prints the mean loss that PEFT gives an adapter on the examples of this program's input."""

import json
import sys

import peft
import torch

if __name__ == "__main__":
    model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    losses = []
    with torch.no_grad():
        for ids, is_trained in json.load(sys.stdin):
            logits = model(torch.tensor([ids[:-1]])).logits[0]
            each = torch.nn.functional.cross_entropy(
                logits, torch.tensor(ids[1:]), reduction="none"
            )
            losses += each[torch.tensor(is_trained[1:])].tolist()
    print(sum(losses) / len(losses))

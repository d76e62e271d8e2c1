"""LoRA's adapters: reading and writing PEFT's folders, and merging adapters into the weights."""

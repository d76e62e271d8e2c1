"""An experiment as a command for Megatron-LM."""

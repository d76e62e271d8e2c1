"""What needs the real classes, and so JAX: importing experiments and building their configs."""

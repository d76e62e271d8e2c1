"""What runs around each step of Pax's loop, and how a run ends."""

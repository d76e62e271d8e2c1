"""The driver and the workers of `data prepare`, and the files that they write."""

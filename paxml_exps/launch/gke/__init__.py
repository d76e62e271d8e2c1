"""A run on Google Kubernetes Engine: its manifest, and the cluster that takes it."""

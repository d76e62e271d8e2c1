"""What happens before the first step: checks of flags and configs, and taking the job folder."""

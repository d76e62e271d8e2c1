"""From a name, a class or a job folder to an experiment, with Pax only where no cache helps."""

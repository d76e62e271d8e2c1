"""Starting runs on other machines or in several processes, and controlling them there."""

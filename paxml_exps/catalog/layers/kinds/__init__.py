"""One module for each kind of attention, feed-forward block, norm or addition to a layer."""

"""Recording commands, submitting them to the queue, and waiting for them."""

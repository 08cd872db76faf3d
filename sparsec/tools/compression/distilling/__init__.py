"""What needs gradients, and so PyTorch. Nothing else imports it."""

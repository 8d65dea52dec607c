"""What all environments on the device share: parameters, batching and resets."""

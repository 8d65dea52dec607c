"""Steps Gymnasium environments, in this process or in workers. No module here imports JAX, so workers stay light."""

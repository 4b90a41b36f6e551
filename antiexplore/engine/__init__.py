"""The training engine: it turns an algorithm's losses into fast gradient updates on a device."""

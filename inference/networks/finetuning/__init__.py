"""Fine-tuning pretrained networks, beside Adam on the pooled rows."""

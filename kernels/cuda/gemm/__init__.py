"""Matrix products in Triton: quantized, by expert, and for LoRAs."""

"""A reader for each format of quantized weights. Each gives a slice as a `QuantizedMatrix`."""

"""int8 quantization: which nodes compute in 8 bits, on which grids, and with which integers."""

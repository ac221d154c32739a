"""Building and checking RKNN models with Rockchip's toolkit, which runs in an environment of its own."""

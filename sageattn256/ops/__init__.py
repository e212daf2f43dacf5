"""The functions that always quantize, their checks, and the torch operators behind them."""

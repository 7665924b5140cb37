"""From a trace to the program that every tower runs. `order.py` lists the passes."""

"""Divides an SPMD program into phases, gives each op its device, and makes the program that each tower runs."""

"""Launches that run with checks added, which look for what a driver forgives."""

"""Ops that exchange values between invocations, natively or by emulation."""

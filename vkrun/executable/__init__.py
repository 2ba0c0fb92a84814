"""What compilers give the runtime, as plain values that can be stored."""

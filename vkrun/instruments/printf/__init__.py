"""The instrument that makes `printf` and assertions work on every driver."""

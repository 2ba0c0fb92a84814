"""Capturing, checking, comparing and timing programs that know nothing of vkrun."""

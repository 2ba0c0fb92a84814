"""`vkrun check`: launches run under checks that look for what a driver forgives."""

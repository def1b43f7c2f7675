"""Keeping passwords, tokens and keys out of all that Onward stores, prints or sends."""

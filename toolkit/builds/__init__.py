"""Choosing and installing framework builds."""

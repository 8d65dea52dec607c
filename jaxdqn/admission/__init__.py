"""Chooses the directory for a request, and reconciles the two. Every refusal is made here, and nothing is written."""

"""Decides which rows are lost, from plain values alone: one module a witness."""

"""Preparing and inspecting token stores."""

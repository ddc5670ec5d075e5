"""Masks written as text: `window:n=8192,radius=128+global:count=2`."""

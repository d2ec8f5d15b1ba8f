"""Lazy reductions: formulas over broadcast axes, evaluated only inside a reduction."""

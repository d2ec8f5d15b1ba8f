"""The benchmarks of the Triton back end: `rows` declares them, `entries` measures one contestant, `workers` many."""

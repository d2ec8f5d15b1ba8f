"""Dense products on the CPU: `steps` plans each operator as products with epilogues, and `norm` is the one kernel."""

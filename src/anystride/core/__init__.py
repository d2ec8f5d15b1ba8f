"""What every family of operators stands on: operands, back ends, tracing, allocation and registration."""

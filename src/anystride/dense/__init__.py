"""Dense products: `matmul`, linear layers and gated MLPs. They are contractions with epilogues."""

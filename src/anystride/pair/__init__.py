"""The pair operators of structure-prediction models: pair-bias attention and the two triangle operators."""

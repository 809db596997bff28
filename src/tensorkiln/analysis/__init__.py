"""What is built on the compiler: checking its results, and timing them."""

"""What is built on the compiler: verify, bench, tune, inspect and quantize."""
